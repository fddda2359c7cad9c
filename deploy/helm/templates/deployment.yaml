{{- $name := include "tgi-hpu.name" . -}}
{{- $secret := .Values.secret -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- with .Values.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {app: {{ $name }}}
  template:
    metadata:
      labels: {app: {{ $name }}}
      {{- if .Values.monitoring.annotations }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "{{ include "tgi-hpu.metricsPort" . | default (int .Values.port) }}"
      {{- end }}
    spec:
      # This covers the preStop sleep, the graceful termination timeout, and the launcher's own five seconds.
      terminationGracePeriodSeconds: {{ add .Values.gracefulTerminationTimeout 20 }}
      # The launcher could mistake Kubernetes' service variables for its own settings.
      enableServiceLinks: false
      {{- if .Values.cards }}
      hostIPC: true
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: {{ toYaml .Values.image }} # from `make image`: push it, and put your registry here
          args: {{- include "tgi-hpu.args" . | nindent 12 }}
          {{- if or $secret.hfToken $secret.apiKey .Values.env }}
          env:
            {{- with $secret.hfToken }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "tgi-hpu.secret" $ }}, key: {{ toYaml . }}}
            {{- end }}
            {{- with $secret.apiKey }}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "tgi-hpu.secret" $ }}, key: {{ toYaml . }}}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
            {{- with include "tgi-hpu.metricsPort" . }}
            - {name: metrics, containerPort: {{ . }}}
            {{- end }}
          resources: {{- include "tgi-hpu.resources" . | nindent 12 }}
          {{- if .Values.cards }}
          securityContext:
            capabilities:
              add: [SYS_NICE]
          {{- end }}
          # /live answers within seconds of the start, and also during downloads and compilation.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1
          lifecycle:
            preStop:
              # Wait until the service stops sending new requests, which a draining server would reject.
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if $secret.apiKeysFile }}
            # It has no subPath, with which the file would never be updated.
            - {name: keys, mountPath: /etc/tgi-hpu, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          {{- if .Values.cache.enabled }}
          persistentVolumeClaim: {claimName: {{ .Values.cache.existingClaim | default (print .Release.Name "-data") | toYaml }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $secret.apiKeysFile }}
        - name: keys
          secret:
            secretName: {{ include "tgi-hpu.secret" $ }}
            items: [{key: {{ toYaml . }}, path: {{ toYaml . }}}]
        {{- end }}
