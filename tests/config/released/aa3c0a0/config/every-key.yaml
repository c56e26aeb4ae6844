# Every key that this release added, each away from its default.
server:
  keepalive_seconds: 5
  cors_origins: ["https://app.example.com"]
  unknown_parameters: ignore
  tls: {cert_file: tls.crt, key_file: tls.key}
responses: {store: false, ttl_seconds: 60, max_bytes: 1048576}
keys:
  - {name: team, key: ["${TEAM_A_KEY}", "${TEAM_B_KEY}"], models: [prod, tuned], priority: 5}
  - {name: hashed, key_sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08}
  - {name: filed, key_file: team.keys}
models:
  - name: chat
    model: org/model
    split_pattern: qwen2
    stop_loops: true
    require_agreement: true
    reply_format:
      reasoning: {open: <think>, close: [</think>, </thought>]}
      answer: {open: <answer>, close: </answer>}
      calls: [{shape: json, open: <calls>, head: "{name}:", tail: ;, separator: " ", close: </calls>}]
      call_id: "{name}:{index}"
    images: {max_count: 2, max_bytes: 1000000, max_pixels: 1000000, hosts: [cdn.example.com], fetch_timeout_seconds: 3}
    defaults:
      generation_config: true
      temperature: 0.6
      top_p: 0.9
      top_k: 20
      min_p: 0.1
      frequency_penalty: 0.1
      presence_penalty: 0.2
      repetition_penalty: 1.1
      max_tokens: 100
      reasoning_effort: low
      max_reasoning_tokens: 50
      chat_template_kwargs: {enable_thinking: false}
    adapters: [{name: tuned, path: org/adapter}]
    backends: [{type: vllm-http, url: "https://vllm:8000", ca_file: ca.crt, drain: true}]
  - name: vectors
    model: org/embedder
    task: embed
    long_inputs: truncate
    prefixes: {query: "query: "}
    matryoshka_dimensions: [64]
    defaults: {input_type: query}
    backends: [{type: transformers}]
aliases:
  - {name: prod, to: {chat: 9, tuned: 1}, fallbacks: [chat], defaults: {temperature: 0}}
