# A 7B model on four A100s, 40 or 80 GB: one vLLM engine on each.
# The weights take 15 GB, so separate engines serve more than one split engine would, and fail separately.
# The gateway keeps each conversation on the engine that has its prefix cached.
# All four share the gateway's one core. `python -m bench worker` says how many tokens a second that carries. Beyond it,
# streams get several tokens in a chunk.
# Needs the `vllm` extra.
models:
  - name: chat
    model: Qwen/Qwen2.5-7B-Instruct
    context_length: 32768  # becomes vLLM's max_model_len
    backends:
      - &worker
        type: vllm
        name: gpu0
        devices: [0]
        engine_args:  # any field of vLLM's AsyncEngineArgs
          dtype: bfloat16
          gpu_memory_utilization: 0.9
          max_num_seqs: 128  # further requests wait in the gateway's fair queue
      - {<<: *worker, name: gpu1, devices: [1]}
      - {<<: *worker, name: gpu2, devices: [2]}
      - {<<: *worker, name: gpu3, devices: [3]}
