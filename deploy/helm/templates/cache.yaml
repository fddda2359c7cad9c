{{- if and .Values.cache.enabled (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-data
  annotations:
    helm.sh/resource-policy: keep
spec:
  # Pods share the weights and the compiled recipes, so that a new pod neither downloads nor compiles.
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ toYaml . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.cache.size }}
{{- end }}
