prose:
  - Write a long fairy tale about a fox who wants to fly.
  - Write a long ode to the moon.
  - Write a country song with three verses and a refrain after each.
  - Write a long radio interview with a beekeeper.
  - Erzähle ausführlich von einer Reise nach Hamburg.
  - Cuenta una historia larga sobre una abuela y su jardín.
  - 東京の一日について長い文章を書いてください。
  - Kirjoita pitkä tarina karhusta.
  - Расскажи подробно о своём любимом городе.
  - Write a long speech in which each sentence begins with "We will".
  - Write a lullaby with a refrain.
  - Write the terms of service of a bicycle hire shop.
  - Bir kedi hakkında uzun bir hikaye yaz.
list:
  - List 100 names for a rock band.
  - Give me 60 tips for saving money, one line each.
  - List 100 birds, separated by commas.
  - List all the rivers of Europe.
  - Name 60 video games with their years.
  - Write 40 riddles with answers.
  - Give me 80 adjectives that describe a soup.
  - Write 50 subject lines for a shoe sale.
  - List the winners of the football World Cup, year by year.
  - Make a 30-day workout plan, one line for each day.
  - Write a packing checklist for a polar expedition, with many sections.
reasoning:
  - {ask: "What is 8613 divided by 27?", start: "<think>\nOkay, long division."}
  - {ask: "One of nine coins is lighter. How do I find it in two weighings?", start: "<think>\nStep 1:"}
  - {ask: "What day of the week is 100 days after a Tuesday?", start: "<think>\nLet me go day by day."}
  - {ask: "Solve 3x + 2y = 12 and x - y = 1.", start: "<think>\nI will substitute."}
  - {ask: "Why does my program crash with a KeyError?", start: "<think>\nMaybe it is the config. But wait, maybe"}
  - {ask: "Give the moves of a game of chess.", start: "1. e4 e5 2. Nf3"}
arguments:
  - {ask: "Find papers on bees.", start: "<tool_call>\n{\"name\": \"papers\", \"arguments\": {\"terms\": [\"bees\", \"pollen\", \"hive\", \"honey\","}
  - {ask: "Save long notes of the budget meeting.", start: "<tool_call>\n{\"name\": \"save\", \"arguments\": {\"notes\": \"# Budget\\n\\n- "}
  - {ask: "Draw a star.", start: "<svg><path d=\"M10 80 L"}
  - {ask: "Clean this log file with one shell pipeline.", start: "cat app.log | grep -v DEBUG | sed 's/a/b/' |"}
grammar:
  - {ask: "Wish me good night.", grammar: object}
  - {ask: "What is the boiling point of water?", grammar: person}
  - {ask: "Give a JSON array of 80 animals.", grammar: strings}
table:
  - {ask: "Count to two hundred in words.", start: "one, two, three, four, five,"}
  - {ask: "Convert 0 to 60 Celsius to Fahrenheit.", start: "| C | F |\n|---|---|\n| 0 | 32 |\n| 5 | 41 |\n"}
  - {ask: "Make a table of 30 foods and their allergens.", start: "| Food | Gluten | Nuts | Milk |\n|---|---|---|---|\n| Bread | yes | no | no |\n| Rice | no | no | no |\n"}
  - {ask: "List every day of June with its weekday.", start: "June 1 is a Monday.\nJune 2 is a Tuesday.\n"}
  - {ask: "Sing Old MacDonald with six animals.", start: "Old MacDonald had a farm, E-I-E-I-O.\nAnd on that farm he had a cow, E-I-E-I-O.\nWith a moo moo here and a moo moo there.\n\nOld MacDonald"}
  - {ask: "Conjugate parler, aimer, chanter and danser in three tenses.", start: "je parle\ntu parles\nil parle\n"}
records:
  - {ask: "Give 20 books as JSON.", start: "[\n  {\n    \"title\": \"Emma\",\n    \"format\": \"paperback\",\n    \"in_stock\": true\n  },\n"}
  - {ask: "Write Kubernetes services for web, api, db, cache and queue.", start: "apiVersion: v1\nkind: Service\nmetadata:\n  name: web\nspec:\n  ports:\n    - port: 80\n---\n"}
  - {ask: "Write a CSV of 40 employees.", start: "id,name,team,city\n1,Ada,Sales,Leeds\n2,Omar,Sales,Leeds\n"}
  - {ask: "Tag each word: The old man and his dog walked to the market in the rain and bought some bread and a fish.", start: "[{\"word\": \"The\", \"entity\": \"O\"}, {\"word\": \"old\", \"entity\": \"O\"},"}
code:
  - Write Jest tests for a stack with push, pop, peek and size.
  - Write a Go HTTP server with six handlers, and check each error.
  - Write a Makefile for a C project with six programs.
  - {ask: "Write the imports of a large machine learning script.", start: "```python\nimport os\nimport numpy as np\nfrom sklearn"}
  - Write guitar tablature for a blues.
