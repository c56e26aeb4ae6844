# A 70B model on eight 80 GB A100s: two vLLM engines, each split over four GPUs.
# The weights take 141 GB. With 40 GB cards, give all eight to one engine.
# Needs the `vllm` extra, and HF_TOKEN for this gated model.
models:
  - name: chat
    model: meta-llama/Llama-3.1-70B-Instruct
    context_length: 32768
    max_output_tokens: 4096  # bounds how long one request holds a slot
    backends:
      - &worker
        type: vllm
        name: gpu0-3
        devices: [0, 1, 2, 3]  # the tensor parallel size is their number
        # A token takes 320 KiB of KV cache, so an engine holds about 500,000: 64 requests of about 8,000 tokens.
        # For longer ones lower both numbers, to 15 for full contexts. gateway_preemptions_total shows an overfull cache.
        max_concurrency: 64
        engine_args:
          dtype: bfloat16
          gpu_memory_utilization: 0.92
          max_num_seqs: 64
      - {<<: *worker, name: gpu4-7, devices: [4, 5, 6, 7]}
