# An autoscaled deployment with one Gaudi card for each pod. `make manifest` generates it from deploy/helm.
---
# Source: tgi-hpu/templates/cache.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tgi-hpu-data
  annotations:
    helm.sh/resource-policy: keep
spec:
  # Pods share the weights and the compiled recipes, so that a new pod neither downloads nor compiles.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi

---
# Source: tgi-hpu/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: tgi-hpu
spec:
  selector: {app: tgi-hpu}
  ports:
    - {name: http, port: 80, targetPort: http}

---
# Source: tgi-hpu/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tgi-hpu
spec:
  selector:
    matchLabels: {app: tgi-hpu}
  template:
    metadata:
      labels: {app: tgi-hpu}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # This covers the preStop sleep, the graceful termination timeout, and the launcher's own five seconds.
      terminationGracePeriodSeconds: 110
      # The launcher could mistake Kubernetes' service variables for its own settings.
      enableServiceLinks: false
      hostIPC: true
      containers:
        - name: server
          image: tgi-hpu:gaudi # from `make image`: push it, and put your registry here
          args:
            - --model-id=meta-llama/Llama-3.1-8B-Instruct
            - --max-total-tokens=4096
            - --port=8080
            - --graceful-termination-timeout=90
            - --json-output
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tgi-hpu, key: hf-token}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: tgi-hpu, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits:
              habana.ai/gaudi: 1
              hugepages-2Mi: 12000Mi
              memory: 64Gi
          securityContext:
            capabilities:
              add: [SYS_NICE]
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
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tgi-hpu-data}

---
# Source: tgi-hpu/templates/autoscaler.yaml
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tgi-hpu
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tgi-hpu}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: tgi_load}
        target: {type: AverageValue, averageValue: 700m}
  behavior:
    # A pod takes minutes to load and warm up, so scale down slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
