# For `promtool test rules`. Each replica has one fault, and "well" is busy with none.
rule_files: [../../config/prometheus-alerts.yml]
evaluation_interval: 15s
tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="deltad", instance="well"}', values: 1x80}
      - {series: 'up{job="deltad", instance="down"}', values: 0x80}
      - {series: 'up{job="other", instance="down"}', values: 0x80}

      - {series: 'vllm:num_requests_running{job="deltad", instance="well"}', values: 8x80}
      - {series: 'deltad:steps_total{job="deltad", instance="well"}', values: 0+900x80}
      - {series: 'vllm:num_requests_running{job="deltad", instance="idle"}', values: 0x80}
      - {series: 'deltad:steps_total{job="deltad", instance="idle"}', values: 900x80}
      - {series: 'vllm:num_requests_running{job="deltad", instance="stalled"}', values: 8x80}
      - {series: 'deltad:steps_total{job="deltad", instance="stalled"}', values: 900x80}

      - {series: 'vllm:corrupted_requests_total{job="deltad", instance="well"}', values: 0x80}
      - {series: 'vllm:corrupted_requests_total{job="deltad", instance="corrupt"}', values: 0x60 1x19}

      - {series: 'vllm:request_success_total{job="deltad", instance="well", finished_reason="stop"}', values: 0+200x80}
      - {series: 'vllm:request_success_total{job="deltad", instance="well", finished_reason="error"}', values: 0+1x80}
      - {series: 'vllm:request_success_total{job="deltad", instance="failing", finished_reason="stop"}', values: 0+50x80}
      - {series: 'vllm:request_success_total{job="deltad", instance="failing", finished_reason="error"}', values: 0+1x80}

      - {series: 'vllm:admission_rejections_total{job="deltad", instance="well"}', values: 0x70 40x9}
      - {series: 'vllm:admission_rejections_total{job="deltad", instance="overloaded"}', values: 0+1x80}

      - {series: 'vllm:num_requests_waiting{job="deltad", instance="well"}', values: 5x30 0 5x30 0 5x16}
      - {series: 'vllm:num_requests_waiting{job="deltad", instance="queued"}', values: 5x80}

      - {series: 'vllm:num_preemptions_total{job="deltad", instance="well"}', values: 0+1x80}
      - {series: 'vllm:num_preemptions_total{job="deltad", instance="cramped"}', values: 0+2x80}

      - {series: 'vllm:time_to_first_token_seconds_bucket{job="deltad", instance="well", le="10.0"}', values: 0+95x80}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="deltad", instance="well", le="20.0"}', values: 0+100x80}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="deltad", instance="well", le="+Inf"}', values: 0+100x80}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="deltad", instance="slow", le="10.0"}', values: 0+85x80}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="deltad", instance="slow", le="20.0"}', values: 0+100x80}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="deltad", instance="slow", le="+Inf"}', values: 0+100x80}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="DeltadDown", instance="down"}', value: 1}
          - {labels: '{alertname="DeltadStalled", instance="stalled"}', value: 1}
          - {labels: '{alertname="DeltadCorruptedRequests", instance="corrupt"}', value: 1}
          - {labels: '{alertname="DeltadRequestsFailing", instance="failing"}', value: 1}
          - {labels: '{alertname="DeltadOverloaded", instance="overloaded"}', value: 1}
          - {labels: '{alertname="DeltadQueueStanding", instance="queued"}', value: 1}
          - {labels: '{alertname="DeltadPreempting", instance="cramped"}', value: 1}
          - {labels: '{alertname="DeltadSlowFirstToken", instance="slow"}', value: 1}
