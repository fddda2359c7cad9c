{{- if .Values.autoscaling.enabled }}
{{- if gt (int .Values.replicas) 1 }}
{{- fail "replicas has no effect with autoscaling: set autoscaling.minReplicas, or autoscaling.enabled=false." }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "tgi-hpu.name" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "tgi-hpu.name" . }}}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: tgi_load}
        target: {type: AverageValue, averageValue: {{ toString .Values.autoscaling.targetLoad | toYaml }}}
  behavior:
    # A pod takes minutes to load and warm up, so scale down slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
{{- end }}
