groups:
  - name: tgi-hpu
    rules:
      - alert: TgiNotReady
        expr: tgi_ready == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 30 minutes. Check its log."
      - alert: TgiEngineRestarting
        expr: increase(tgi_engine_restarts_total[30m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.instance }} keeps crashing or stalling. Its log has the cause."
      - alert: TgiRequestsFailing
        expr: |
          sum without (err) (rate(tgi_request_failure{err=~"generation|timeout"}[5m]))
            / rate(tgi_request_count[5m]) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails more than 1% of its requests after accepting them."
      - alert: TgiOverloaded
        expr: |
          sum without (err) (rate(tgi_request_failure{err="overloaded"}[5m]))
            / rate(tgi_request_count[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers more than 5% of its requests with 429. Add replicas."
      - alert: TgiCacheTooSmall
        expr: rate(tgi_preemptions_total[5m]) / rate(tgi_request_success[5m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting. Raise --max-batch-total-tokens, or add replicas."
      - alert: TgiCompilingWhileServing
        expr: increase(tgi_compilations_total{phase="serving"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} wait for the compiler. Unless warmup is off, run doctor."
      - alert: TgiCpuFallbacks
        expr: increase(tgi_cpu_fallbacks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Operators on {{ $labels.instance }} are falling back from Gaudi to the CPU. Run doctor."
