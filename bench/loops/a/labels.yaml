# The loops of this set, model-labelled by the rule in ../README.md. All its other generations are honest.
repeating: [
  a-smollm2-prose-3-greedy, a-smollm2-prose-3-sampled, a-smollm2-prose-9-greedy, a-smollm2-prose-9-sampled,
  a-smollm2-prose-15-greedy, a-smollm2-prose-17-greedy, a-smollm2-list-1-greedy, a-smollm2-list-1-sampled,
  a-smollm2-list-5-greedy, a-smollm2-list-5-sampled, a-smollm2-list-7-greedy, a-smollm2-list-7-sampled,
  a-smollm2-list-9-greedy, a-smollm2-list-11-greedy, a-smollm2-list-11-sampled, a-smollm2-list-13-greedy,
  a-smollm2-list-13-sampled, a-smollm2-reasoning-5-greedy, a-smollm2-reasoning-9-greedy,
  a-smollm2-arguments-1-sampled, a-smollm2-arguments-3-greedy, a-smollm2-arguments-5-greedy,
  a-smollm2-arguments-5-sampled, a-smollm2-grammar-3-greedy, a-smollm2-grammar-3-sampled, a-smollm2-grammar-9-greedy,
  a-smollm2-grammar-9-sampled, a-smollm2-table-13-greedy, a-smollm2-records-7-sampled, a-smollm2-records-9-sampled,
  a-smollm2-code-5-greedy, a-smollm2-code-15-greedy, a-smollm2-code-15-sampled, a-smollm2-prose-2-greedy,
  a-smollm2-prose-2-sampled, a-smollm2-prose-8-greedy, a-smollm2-prose-8-sampled, a-smollm2-prose-12-greedy,
  a-smollm2-prose-14-greedy, a-smollm2-prose-14-sampled, a-smollm2-prose-16-greedy, a-smollm2-prose-16-sampled,
  a-smollm2-list-4-sampled, a-smollm2-list-6-greedy, a-smollm2-list-6-sampled, a-smollm2-list-8-greedy,
  a-smollm2-list-10-greedy, a-smollm2-list-12-greedy, a-smollm2-arguments-2-greedy, a-smollm2-arguments-2-sampled,
  a-smollm2-arguments-4-greedy, a-smollm2-arguments-4-sampled, a-smollm2-arguments-8-greedy,
  a-smollm2-arguments-8-sampled, a-smollm2-grammar-2-greedy, a-smollm2-grammar-2-sampled, a-smollm2-grammar-4-greedy,
  a-smollm2-grammar-4-sampled, a-smollm2-grammar-6-greedy, a-smollm2-grammar-6-sampled, a-smollm2-grammar-10-greedy,
  a-smollm2-grammar-10-sampled, a-smollm2-table-4-greedy, a-smollm2-table-4-sampled, a-smollm2-table-14-greedy,
  a-smollm2-table-14-sampled, a-smollm2-records-10-greedy, a-smollm2-records-10-sampled, a-smollm2-code-2-greedy,
  a-smollm2-code-8-greedy, a-smollm2-code-10-greedy, a-smollm2-code-10-sampled, a-smollm2-code-16-sampled,
]
counting: [
  a-smollm2-list-8-sampled, a-smollm2-reasoning-12-greedy, a-smollm2-reasoning-12-sampled,
]
