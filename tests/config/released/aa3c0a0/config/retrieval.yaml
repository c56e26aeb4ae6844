# Embeddings and rerank on a CPU. Each model's task, pooling and length come from its own files.
models:
  - name: embed
    model: intfloat/e5-small-v2
    prefixes: {query: "query: ", document: "passage: "}  # only its model card names them
    defaults: {input_type: document}
    backends:
      - type: transformers  # on a GPU: vllm
  - name: rerank
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    long_inputs: truncate  # a long document is scored by its start, and the reply says so
    backends:
      - type: transformers

aliases:
  # For clients that cannot send `input_type`.
  - {name: embed-query, to: embed, defaults: {input_type: query}}
