# A 70B model in vLLM, inside the gateway's process, across four A100s of 80 GB.
auth:
  existingSecret: gateway-keys  # entries: default, admin
hubToken:
  existingSecret: hub-token  # entry: token

models:
  - name: chat
    model: meta-llama/Llama-3.3-70B-Instruct
    context_length: 32768
    backends:
      - type: vllm
        devices: [0, 1, 2, 3]
        # The gateway admits max_num_seqs requests. The KV cache holds 64 of about 8,000 tokens.
        engine_args: {gpu_memory_utilization: 0.9, max_num_seqs: 64}

gpus: 4
nodeSelector:
  nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
resources:
  requests: {cpu: "16", memory: 128Gi}
  limits: {memory: 192Gi}
shmSize: 16Gi
cache:
  size: 300Gi
