# A TGI pool that grows with the gateway's queue, behind an alias. It needs prometheus-adapter, with these values:
#
#   rules:
#     external:
#       - seriesQuery: '{__name__=~"gateway_(queued|in_flight)_requests", namespace!=""}'
#         resources: {overrides: {namespace: {resource: namespace}}}
#         metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
auth:
  existingSecret: gateway-keys  # entries: default, admin, tgi_api_key
  reloadKeys: true

models:
  - name: chat
    model: Qwen/Qwen2.5-7B-Instruct
    defaults: {generation_config: true}
    routing: {queue_size: 512, queue_timeout_seconds: 120}  # a new pod takes minutes
aliases:
  - {name: gpt-4o-mini, to: chat}

# Each gateway pod would fill TGI's slots by itself. With one, all that exceeds them waits in its queue.
replicas: 1
serviceMonitor:
  enabled: true

tgi:
  enabled: true
  model: chat
  maxConcurrentRequests: 64
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  autoscaling:
    enabled: true
    minReplicas: 1
    maxReplicas: 8
    # The autoscaler takes the larger of the two counts.
    metrics:
      - type: External
        external:
          metric: {name: gateway_queued_requests, selector: {matchLabels: {model: chat}}}
          target: {type: AverageValue, averageValue: "16"}
      # An empty queue does not show that a pod can go. This keeps the pool about three quarters full.
      - type: External
        external:
          metric: {name: gateway_in_flight_requests, selector: {matchLabels: {model: chat}}}
          target: {type: AverageValue, averageValue: "48"}
