apiVersion: v1
kind: Service
metadata:
  name: {{ include "tgi-hpu.name" . }}
spec:
  {{- if ne .Values.service.type "ClusterIP" }}
  type: {{ .Values.service.type }}
  {{- end }}
  selector: {app: {{ include "tgi-hpu.name" . }}}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
