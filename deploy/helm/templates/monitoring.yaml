{{- $name := include "tgi-hpu.name" . }}
{{- $labels := merge (dict "app" .Release.Name) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {app: {{ $name }}}
  # The alerts find a pod's Deployment by this label.
  podTargetLabels: [app]
  podMetricsEndpoints:
    - {port: {{ if include "tgi-hpu.metricsPort" . }}metrics{{ else }}http{{ end }}, path: /metrics}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  tgi-hpu.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
