# Embeddings and rerank inside the gateway, on a CPU.
auth:
  existingSecret: gateway-keys  # entries: default, admin

models:
  - name: embed
    model: intfloat/e5-small-v2
    prefixes: {query: "query: ", document: "passage: "}
    defaults: {input_type: document}
    backends:
      - type: transformers
  - name: rerank
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    long_inputs: truncate
    backends:
      - type: transformers
aliases:
  - {name: embed-query, to: embed, defaults: {input_type: query}}

resources:
  requests: {cpu: "2", memory: 2Gi}
  limits: {memory: 4Gi}
startupSeconds: 600
