# The gateway in front of SGLang pods that a headless Service lists. Start each with:
#   sglang serve --model-path Qwen/Qwen2.5-7B-Instruct --host 0.0.0.0 --incremental-streaming-output --api-key KEY
auth:
  existingSecret: gateway-keys  # entries: default, admin, sglang_api_key

models:
  - name: chat
    model: Qwen/Qwen2.5-7B-Instruct
    backends:
      - {type: sglang, url: "http://sglang-headless.engines.svc:30000", discover: true, api_key: "${SGLANG_API_KEY}"}
extraEnv:
  - name: SGLANG_API_KEY
    valueFrom:
      secretKeyRef: {name: gateway-keys, key: sglang_api_key}

resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 2Gi}
