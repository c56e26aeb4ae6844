# A small model that sees, inside the gateway, on a CPU.
auth:
  existingSecret: gateway-keys  # entries: default, admin

models:
  - name: vision
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    images:
      max_count: 4
      hosts: [cdn.example.com]  # other images must come as data: URLs
    backends:
      - type: transformers
server:
  max_body_bytes: 29360128  # 28 MiB, for 20 MiB of images as base64. An ingress may have a lower limit of its own

resources:
  requests: {cpu: "4", memory: 4Gi}
  limits: {memory: 8Gi}
startupSeconds: 600
