# The thresholds of the warnings suit interactive use. Raise them for batch work.
groups:
  - name: deltad
    rules:
      - alert: DeltadDown
        expr: up{job="deltad"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See journalctl -u deltad."

      - alert: DeltadStalled
        expr: |
          min_over_time(vllm:num_requests_running{job="deltad"}[1m]) > 0
          and increase(deltad:steps_total{job="deltad"}[1m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests and runs no step. Check the GPU, and restart it."

      - alert: DeltadCorruptedRequests
        expr: increase(vllm:corrupted_requests_total{job="deltad"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} computed values that are not finite. Check the checkpoint and the GPU."

      - alert: DeltadRequestsFailing
        expr: |
          sum without (finished_reason) (rate(vllm:request_success_total{job="deltad", finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total{job="deltad"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests on {{ $labels.instance }} end in an error. The log has the cause."

      - alert: DeltadOverloaded
        expr: rate(vllm:admission_rejections_total{job="deltad"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests for lack of room. Add a replica, or slow the clients."

      - alert: DeltadQueueStanding
        expr: min_over_time(vllm:num_requests_waiting{job="deltad"}[1m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} never empties. Raise --max-num-seqs, or add a replica."

      - alert: DeltadPreempting
        expr: rate(vllm:num_preemptions_total{job="deltad"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps running out of KV pages. Give it more memory, or lower --max-num-seqs."

      - alert: DeltadSlowFirstToken
        expr: histogram_quantile(0.9, rate(vllm:time_to_first_token_seconds_bucket{job="deltad"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests on {{ $labels.instance }} wait over 10 s for a token. Check the queue and the cache's hits."
