# A Prometheus rule file. The chart wraps it in a PrometheusRule; elsewhere, name it under `rule_files`.
groups:
  - name: verbatim-gateway-output
    rules:
      - alert: GatewayUnrequestedTruncations
        expr: |
          sum by (namespace, job, model) (increase(gateway_truncations_total{cause!~"request_limit|loop|stop_.*"}[10m]))
            / (sum by (namespace, job, model) (increase(gateway_finish_reasons_total[10m])) >= 50)
            > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s replies hit a limit that the caller did not set."
          runbook: >-
            The truncation dashboard's first row says what to change. If the model loops, set stop_loops and raise
            no limit. Otherwise, for configured_limit, raise the setting that `truncation.setting` names in the request
            log. With no `setting`, have clients stream. For context_window, raise the context length or have clients
            set trim_history. For backend_limit, send such requests to another type of engine.

      - alert: GatewayModelLoops
        expr: |
          (sum by (namespace, job, model) (increase(gateway_loops_total[10m])) >= 3)
            / (sum by (namespace, job, model) (increase(gateway_finish_reasons_total[10m])) >= 50)
            > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s replies end in a loop."
          runbook: >-
            Do not raise a limit. Set stop_loops on the model, so that a loop frees its engine. Then make loops rarer:
            run `gateway verify`, and sample as the model's makers advise, since temperature 0 loops most.
            Request log lines whose `truncation` has `looping` name the keys.

      - alert: GatewayReasoningEatsBudget
        expr: |
          sum by (namespace, job, model) (increase(gateway_truncation_diagnoses_total{diagnosis="reasoning"}[10m]))
            / (sum by (namespace, job, model) (increase(gateway_finish_reasons_total[10m])) >= 50)
            > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s replies are cut while it still thinks."
          runbook: >-
            These callers get no answer. Set max_reasoning_tokens in the model's defaults, well below their limit.
            The gateway then closes the reasoning there, and the model answers with the tokens that are left.

      - alert: GatewayStructuredOutputCut
        expr: |
          (sum by (namespace, job, model) (increase(gateway_truncations_total{cut=~"json|tool_call"}[10m])) >= 3)
            / (sum by (namespace, job, model) (increase(gateway_finish_reasons_total[10m])) >= 50)
            > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s replies end inside JSON or a tool call."
          runbook: >-
            Callers cannot parse these replies. Request log lines with a `truncation` name the key and the cause.
            If it has `looping`, a higher limit will not help: set stop_loops, and have the caller ask again with a
            higher temperature. For stop_string and stop_token, the caller must drop that stop. Otherwise raise the limit
            that `setting` names, or for request_limit the caller's max_tokens. Do not shorten the JSON with maxLength
            or maxItems: the grammar then cuts the values themselves.

      - alert: GatewaySchemaBoundReached
        expr: |
          (sum by (namespace, job, model) (increase(gateway_notices_total{notice="schema_bound_reached"}[10m])) >= 3)
            / (sum by (namespace, job, model) (increase(gateway_finish_reasons_total[10m])) >= 50)
            > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s replies have a value that ends at its schema's bound."
          runbook: >-
            The JSON is valid, but the grammar may have cut the value short. Request log lines with `fields_at_bound`
            name the key and the field. Have the caller raise or remove that maxLength or maxItems. If the size is
            meant to be fixed, an equal minLength or minItems says so.

      - alert: GatewayInvalidCalls
        # Not a ratio: a reply whose call is broken off does not finish in `tool_calls`, so there may be none of those.
        expr: |
          (sum by (namespace, job, model, backend) (increase(gateway_invalid_calls_total[10m])) >= 5)
            > 0.05 * sum by (namespace, job, model, backend) (
              increase(gateway_finish_reasons_total{finish_reason="tool_calls"}[10m])
            )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} wrote {{ $value | humanize }} invalid tool calls for {{ $labels.model }} in 10 minutes."
          runbook: >-
            The truncation dashboard shows their kind, by backend. If one backend has them, or they began with a
            rollout, run `gateway verify`, and compare its revision and quantization with the others'. For invalid_json
            and schema, have the caller set `strict` on its tools: such a call is then written again under its schema.
            For unknown_tool, check that the prompt and the history name only tools that the request has.

      - alert: GatewayReplicaQuarantined
        expr: max by (namespace, job, model, backend) (gateway_replicas{state="quarantined"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.backend }} failed verification for {{ $labels.model }} and gets no traffic."
          runbook: >-
            /admin/status and the replica_quarantined log line give the failed check and its fix. Most often the
            engine has another model or revision than the gateway. The replica returns by itself once it passes.

      - alert: GatewayReplicasDisagree
        expr: max by (namespace, job, model, backend) (gateway_disagreeing_replicas) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.backend }} holds other weights than its peers under {{ $labels.model }}."
          runbook: >-
            A replica that differs from a majority gets no traffic. With no majority, callers get different models
            under one name. /admin/status has each replica's `agreement` finding. Load
            the same model and revision everywhere, or declare the backend's quantization. Set require_agreement to
            let only one side serve.

      - alert: GatewayAdapterMissing
        expr: max by (namespace, job, model, backend) (gateway_missing_adapters) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.backend }} lacks an adapter of {{ $labels.model }}."
          runbook: >-
            That adapter's requests go to the other replicas, or get a 503 if none has it. /admin/status and the
            adapter_missing log line name it, and say how to load it. If that is intended, add `adapters` to `accept`.

      - alert: GatewayTokenMismatch
        expr: sum by (namespace, job, model, backend) (increase(gateway_token_mismatches_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} counted a prompt for {{ $labels.model }} differently from the gateway."
          runbook: >-
            The model may have read other tokens than it should. The token_mismatch log line has the request id and
            both counts. Run `gateway verify`, and compare the engine's tokenizer and revision with the gateway's.

  - name: verbatim-gateway-service
    rules:
      - alert: GatewayNoUsableReplica
        # Not for a model whose replicas were all drained on purpose.
        expr: |
          sum by (namespace, job, model) (gateway_replicas{state="ready"}) == 0
            unless (
              sum by (namespace, job, model) (gateway_replicas{state="draining"}) > 0
                unless sum by (namespace, job, model) (gateway_replicas{state!="draining"}) > 0
            )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no usable replica, so its requests get 503."
          runbook: >-
            /admin/status gives each replica's state and problem. Starting: wait for the load. Down: read the
            engine's log, and check the network. Quarantined: apply the fix shown. None listed: DNS has no address.

      - alert: GatewayReplicaDown
        expr: max by (namespace, job, model, backend) (gateway_replicas{state="down"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.backend }} is down, so {{ $labels.model }} has less room and fewer spares."
          runbook: >-
            /admin/status and the replica_down log line give the problem. Read the engine's log, and check the network.
            The replica returns by itself once it answers. If it is meant to be out, set `drain` on its backend.

      - alert: GatewayGone
        expr: |
          group by (namespace, job) (last_over_time(gateway_config_reloads_total[6h]))
            unless group by (namespace, job) (gateway_config_reloads_total)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No process of {{ $labels.job }} answers Prometheus, so no other alert can fire."
          runbook: >-
            Read the last lines of the gateway's log: an invalid configuration or an unset variable stops it at once.
            If it runs, check that Prometheus can reach it. After an uninstall, silence this for six hours.

      - alert: GatewayErrors
        expr: |
          sum by (namespace, job, model) (increase(gateway_requests_total{status=~"5.."}[5m]))
            / (sum by (namespace, job, model) (increase(gateway_requests_total[5m])) >= 20)
            > 0.05
            unless (
              sum by (namespace, job, model) (gateway_replicas{state="draining"}) > 0
                unless sum by (namespace, job, model) (gateway_replicas{state!="draining"}) > 0
            )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail, even after failover."
          runbook: >-
            The overview dashboard shows the status and the backend. For 502 and 504, read the backend_failed log
            lines. For 503, look at replica health. 500 is a fault in the gateway: read the internal_error lines.

      - alert: GatewaySaturated
        expr: |
          (
            sum by (namespace, job, model) (avg_over_time(gateway_in_flight_requests[2m]))
              + sum by (namespace, job, model) (avg_over_time(gateway_queued_requests[2m]))
          ) / (sum by (namespace, job, model) (gateway_capacity_requests) > 0)
            > 0.9
          or sum by (namespace, job, model) (avg_over_time(gateway_queued_requests[2m])) >= 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is over 90% full, or its requests wait in the queue."
          runbook: >-
            Add replicas or an overflow tier. If the engines have room, raise max_concurrency. If one caller is the
            cause, the request log names its key: give that key a limit.

      - alert: GatewaySlowFirstToken
        expr: |
          histogram_quantile(
            0.95, sum by (namespace, job, model, le) (rate(gateway_time_to_first_token_seconds_bucket[5m]))
          ) > 10
            and sum by (namespace, job, model) (increase(gateway_time_to_first_token_seconds_count[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty of {{ $labels.model }}'s replies takes over 10 s to begin."
          runbook: >-
            On the overview dashboard, compare the time in the queue with the prompts' length. If requests wait, add
            replicas. If prompts have grown, look at the cache hits. If one backend is slow, read its engine's log.

      - alert: GatewayClientsGiveUp
        expr: |
          sum by (namespace, job, model) (increase(gateway_requests_total{status="499"}[10m]))
            / (sum by (namespace, job, model) (increase(gateway_requests_total[10m])) >= 50)
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s clients leave before their reply ends."
          runbook: >-
            Request log lines with the status 499 name the keys. If their `seconds` are all alike, a client or a proxy
            has that timeout: raise it, or stream. Otherwise look at the latency on the overview dashboard.

      - alert: GatewayRedisFailing
        expr: sum by (namespace, job) (increase(gateway_redis_failures_total[3m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis does not answer {{ $labels.job }}, so limits, stored responses and kept turns are not shared."
          runbook: >-
            The redis_failed and store_failed log lines give the error. Check Redis, its memory and the network.
            The gateway goes back to it by itself.

      - alert: GatewayConfigRefused
        expr: min by (namespace, job) (gateway_config_current) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refused a changed configuration and goes on with the old one."
          runbook: >-
            The reload_refused log line gives the reason. If the change needs a restart, restart. If the file is
            invalid, fix it first, with `gateway check`: a process that starts with it exits.
