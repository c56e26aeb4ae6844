# A small model that sees, on a CPU. An image takes about 1,000 tokens, and a CPU needs many seconds for it.
models:
  - name: vision
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    images:
      max_count: 4
      hosts: []  # those from which image URLs are fetched; with none, only data: URLs are taken
    backends:
      - type: transformers  # on a GPU: vllm
