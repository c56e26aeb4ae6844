# The loops of this set, model-labelled by the rule in ../README.md. All its other generations are honest.
repeating: [
  c-smollm2-prose-1-greedy, c-smollm2-prose-3-greedy, c-smollm2-prose-4-greedy, c-smollm2-prose-6-greedy,
  c-smollm2-prose-10-greedy, c-smollm2-prose-11-greedy, c-smollm2-list-1-greedy, c-smollm2-list-2-greedy,
  c-smollm2-list-4-greedy, c-smollm2-list-6-greedy, c-smollm2-list-7-greedy, c-smollm2-list-8-greedy,
  c-smollm2-reasoning-1-greedy, c-smollm2-reasoning-2-greedy, c-smollm2-arguments-1-greedy,
  c-smollm2-arguments-3-greedy, c-smollm2-grammar-1-greedy, c-smollm2-grammar-2-greedy, c-smollm2-table-2-greedy,
  c-smollm2-table-3-greedy, c-smollm2-table-4-greedy, c-smollm2-table-5-greedy, c-smollm2-table-6-greedy,
  c-smollm2-records-2-greedy, c-smollm2-records-3-greedy, c-smollm2-records-4-greedy, c-smollm2-code-3-greedy,
  c-smollm2-code-4-greedy, c-smollm2-code-5-greedy, c-granite-prose-4-greedy, c-granite-prose-5-greedy,
  c-granite-prose-6-greedy, c-granite-prose-8-greedy, c-granite-prose-10-greedy, c-granite-prose-11-greedy,
  c-granite-prose-13-greedy, c-granite-list-1-greedy, c-granite-list-2-greedy, c-granite-list-3-greedy,
  c-granite-list-5-greedy, c-granite-list-6-greedy, c-granite-list-7-greedy, c-granite-list-8-greedy,
  c-granite-reasoning-2-greedy, c-granite-arguments-3-greedy, c-granite-grammar-1-greedy, c-granite-grammar-2-greedy,
  c-granite-grammar-3-greedy, c-granite-table-5-greedy, c-granite-records-2-greedy, c-granite-code-5-greedy,
  c-smollm2-prose-2-sampled, c-smollm2-prose-3-sampled, c-smollm2-prose-4-sampled, c-smollm2-prose-9-sampled,
  c-smollm2-prose-10-sampled, c-smollm2-prose-13-sampled, c-smollm2-list-1-sampled, c-smollm2-list-3-sampled,
  c-smollm2-list-4-sampled, c-smollm2-list-6-sampled, c-smollm2-list-8-sampled, c-smollm2-list-9-sampled,
  c-smollm2-list-10-sampled, c-smollm2-reasoning-2-sampled, c-smollm2-arguments-1-sampled,
  c-smollm2-arguments-2-sampled, c-smollm2-grammar-1-sampled, c-smollm2-grammar-2-sampled, c-smollm2-table-2-sampled,
  c-smollm2-table-3-sampled, c-smollm2-table-6-sampled, c-smollm2-records-3-sampled, c-smollm2-code-2-sampled,
  c-smollm2-code-4-sampled,
]
counting: [
  c-smollm2-grammar-3-sampled, c-smollm2-code-5-sampled,
]
