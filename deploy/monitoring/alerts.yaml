groups:
  - name: tgi-hpu
    rules:
      # A pod's series end when its scrape fails and when it leaves service discovery, so these two count series.
      - alert: TgiServerGone
        expr: |
          group by (job, namespace, app) (present_over_time(tgi_ready[1d]))
            unless group by (job, namespace, app) (tgi_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No pod of {{ or $labels.app $labels.job }} answers Prometheus any more."
      # The median overlooks a rolling update's extra pod. kube-state-metrics, if it is there, tells of a scale-down.
      - alert: TgiPodGone
        expr: |
          count by (job, namespace, app) (tgi_ready)
            < floor(quantile_over_time(0.5, count by (job, namespace, app) (tgi_ready)[2h:1m]))
          unless on (namespace, app) count by (namespace, app) (tgi_ready)
            >= max by (namespace, app) (label_replace(kube_deployment_spec_replicas, "app", "$1", "deployment", "(.+)"))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod of {{ or $labels.app $labels.job }} is gone, and none has replaced it. Pods left: {{ $value }}."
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
