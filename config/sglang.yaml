# SGLang servers. The gateway reads each one's context length and number of slots from the server.
#
#   sglang serve --model-path Qwen/Qwen2.5-7B-Instruct --host 0.0.0.0 --incremental-streaming-output
#
# Without that last flag, each event of a stream repeats the whole reply so far.
models:
  - name: chat
    model: Qwen/Qwen2.5-7B-Instruct
    backends:
      - type: sglang
        url: http://sglang:30000  # the server's root, without /v1
        discover: true  # one replica for each address of that name
