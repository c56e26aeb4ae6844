# The loops of this set, model-labelled by the rule in ../README.md. All its other generations are honest.
repeating: [
  b-smollm2-prose-1-greedy, b-smollm2-prose-2-greedy, b-smollm2-prose-2-sampled, b-smollm2-prose-3-greedy,
  b-smollm2-prose-5-greedy, b-smollm2-prose-7-greedy, b-smollm2-prose-7-sampled, b-smollm2-prose-8-greedy,
  b-smollm2-prose-9-greedy, b-smollm2-prose-10-sampled, b-smollm2-prose-11-greedy, b-smollm2-prose-11-sampled,
  b-smollm2-prose-12-greedy, b-smollm2-prose-12-sampled, b-smollm2-list-1-greedy, b-smollm2-list-3-sampled,
  b-smollm2-list-4-greedy, b-smollm2-list-6-greedy, b-smollm2-list-6-sampled, b-smollm2-list-7-greedy,
  b-smollm2-list-8-greedy, b-smollm2-list-8-sampled, b-smollm2-list-10-greedy, b-smollm2-list-10-sampled,
  b-smollm2-list-11-greedy, b-smollm2-list-11-sampled, b-smollm2-reasoning-3-greedy, b-smollm2-reasoning-3-sampled,
  b-smollm2-reasoning-5-greedy, b-smollm2-reasoning-6-greedy, b-smollm2-arguments-1-greedy,
  b-smollm2-arguments-1-sampled, b-smollm2-arguments-2-greedy, b-smollm2-arguments-3-greedy,
  b-smollm2-grammar-1-greedy, b-smollm2-grammar-1-sampled, b-smollm2-grammar-2-greedy, b-smollm2-grammar-2-sampled,
  b-smollm2-table-1-greedy, b-smollm2-table-1-sampled, b-smollm2-table-2-greedy, b-smollm2-table-3-greedy,
  b-smollm2-table-3-sampled, b-smollm2-table-5-greedy, b-smollm2-table-5-sampled, b-smollm2-table-6-greedy,
  b-smollm2-table-6-sampled, b-smollm2-records-1-greedy, b-smollm2-records-1-sampled, b-smollm2-records-2-greedy,
  b-smollm2-records-2-sampled, b-smollm2-records-4-greedy, b-smollm2-records-4-sampled, b-smollm2-code-3-greedy,
  b-smollm2-code-3-sampled, b-smollm2-code-4-greedy, b-smollm2-code-5-sampled,
]
counting: [
  b-smollm2-list-5-greedy, b-smollm2-list-9-greedy, b-smollm2-list-9-sampled, b-smollm2-reasoning-2-greedy,
  b-smollm2-arguments-2-sampled, b-smollm2-records-3-greedy, b-smollm2-code-5-greedy,
]
