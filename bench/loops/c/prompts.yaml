prose:
  - Write a long diary entry by a sailor lost in fog.
  - Write a long love poem in free verse.
  - Write a pop song about leaving home, and repeat the chorus.
  - Write a long quarrel between a landlord and a tenant, as a script.
  - Raconte une longue histoire sur un boulanger.
  - Escreva um texto longo sobre o futebol no Brasil.
  - 请详细介绍中国的茶文化。
  - Napisz długie opowiadanie o smoku.
  - 가을에 대한 긴 글을 써 주세요.
  - Write a long prayer for the harvest.
  - Write a marching chant for a football crowd.
  - Explain in detail how a refrigerator works.
  - Tulis cerita panjang tentang seorang nelayan.
list:
  - List 100 names for a boat.
  - Give me 60 things to do on a rainy day, one line each.
  - List 100 kinds of cheese, separated by commas.
  - List all the islands of Greece.
  - Name 60 novels with their authors.
  - Write 40 quiz questions about space, with answers.
  - Give me 80 words that begin with "str".
  - Write 50 daily affirmations.
  - List the Roman emperors in order, with their dates.
  - Make a meal plan for four weeks, day by day.
  - Outline a book on gardening, with 20 chapters and their sections.
reasoning:
  - {ask: "What is the greatest common divisor of 1071 and 462?", start: "<think>\nLet me see. First,"}
  - {ask: "Three boxes are all labelled wrongly. How do I fix the labels with one draw?", start: "<think>\nHmm, wait."}
  - {ask: "Sally has 3 brothers, each with 2 sisters. How many sisters has she?", start: "<think>\nWait, this is tricky. Maybe"}
  - {ask: "Prove that there are infinitely many primes.", start: "<think>\nAssume"}
  - {ask: "Find the cheapest hotel in Oslo.", start: "Thought: I should search.\nAction: search(\"hotel Oslo\")\nObservation: no results\nThought:"}
  - {ask: "Sort 5, 2, 9, 1, 7, 3 by bubble sort, and show each step.", start: "Step 1:"}
arguments:
  - {ask: "Label this ticket about a slow login page with all labels that fit.", start: "<tool_call>\n{\"name\": \"label\", \"arguments\": {\"labels\": [\"bug\", \"login\", \"slow\", \"web\","}
  - {ask: "Post a long birthday greeting for Mia.", start: "<tool_call>\n{\"name\": \"post\", \"arguments\": {\"text\": \"Happy birthday, Mia!\\n\\n"}
  - {ask: "Make a signed link to the report.", start: "https://example.com/report?token=eyJhbGciOi"}
  - {ask: "Find all customers who never ordered.", start: "SELECT c.id FROM customers c WHERE c.id NOT IN (SELECT"}
grammar:
  - {ask: "Tell a short story.", grammar: object}
  - {ask: "Who painted the Mona Lisa?", grammar: person}
  - {ask: "Give a JSON array of 80 cities.", grammar: strings}
table:
  - {ask: "Count down from 400.", start: "400, 399, 398, 397,"}
  - {ask: "Count to 64 in binary.", start: "000000\n000001\n000010\n000011\n"}
  - {ask: "Make an attendance sheet for 30 pupils.", start: "| Pupil | Mon | Tue | Wed |\n|---|---|---|---|\n| Ana | present | present | absent |\n| Ben | present | present | present |\n"}
  - {ask: "Show 40 epochs of a training log.", start: "Epoch 1: the loss is 2.31 and the accuracy is 0.12\nEpoch 2: the loss is 2.10 and the accuracy is 0.19\n"}
  - {ask: "Sing ten green bottles.", start: "Ten green bottles hanging on the wall,\nTen green bottles hanging on the wall,\nAnd if one green bottle should accidentally fall,\nThere'll be nine green bottles hanging on the wall.\n\nNine"}
  - {ask: "Write the truth table of four inputs and their AND.", start: "| A | B | C | D | AND |\n|---|---|---|---|---|\n| F | F | F | F | F |\n| F | F | F | T | F |\n"}
records:
  - {ask: "Give 30 sensor readings as JSON.", start: "[\n  {\"sensor\": \"s1\", \"unit\": \"celsius\", \"value\": 20.1, \"ok\": true},\n  {\"sensor\": \"s2\","}
  - {ask: "Write a JSON schema for an address with twelve fields.", start: "{\n  \"type\": \"object\",\n  \"properties\": {\n    \"street\": {\"type\": \"string\"},\n"}
  - {ask: "Show the output of 30 passing tests.", start: "tests/test_cart.py::test_add PASSED\ntests/test_cart.py::test_remove PASSED\n"}
  - {ask: "Write an answer key for 60 multiple choice questions.", start: "1. B\n2. D\n3. A\n4. A\n"}
code:
  - Write a C# class Car with properties, a constructor and a builder for eight fields.
  - Write a Rust enum of the weekdays with Display and FromStr.
  - Write an HTML page with a navigation bar, six cards and a footer.
  - {ask: "Build a deep convolutional network in Keras.", start: "```python\nmodel = Sequential()\nmodel.add("}
  - Draw a castle in ASCII art.
