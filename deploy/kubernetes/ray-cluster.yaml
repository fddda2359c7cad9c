# Two data-parallel replicas with tensor parallelism over eight Gaudi cards each. Needs KubeRay 1.6 or later.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tgi-hpu-ray
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: 2.61.0 # must match the Ray version in the image
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata:
        labels: {app: tgi-hpu-ray}
      spec:
        terminationGracePeriodSeconds: 110
        enableServiceLinks: false
        containers:
          - name: launcher
            image: tgi-hpu:gaudi # built with ARGS="--build-arg EXTRAS=otel,ray"
            # The head runs the launcher and no model rank. The `args` below go to the launcher.
            command:
              - bash
              - -c
              - >-
                ray start --head --num-cpus=0 --include-dashboard=false --disable-usage-stats
                && exec text-generation-launcher "$@"
              - launcher
            args:
              - --model-id=meta-llama/Llama-3.1-70B-Instruct
              - --ray-address=auto
              - --num-shard=8
              - --data-parallel-size=2
              - --max-concurrent-requests=512
              - --port=8000
              - --json-output
            env:
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: tgi-hpu, key: hf-token}
              - name: API_KEY
                valueFrom:
                  secretKeyRef: {name: tgi-hpu, key: api-key}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
            resources:
              limits: {cpu: 4, memory: 16Gi}
            startupProbe:
              httpGet: {path: /live, port: http}
              periodSeconds: 2
              failureThreshold: 90
            livenessProbe:
              httpGet: {path: /live, port: http}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 6
            # /ready would deadlock, because the workers must reach this pod before the model can load.
            readinessProbe:
              tcpSocket: {port: gcs-server}
  workerGroupSpecs:
    - groupName: gaudi
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        resources: '"{\"HPU\": 8}"'
      template:
        metadata:
          labels: {app: tgi-hpu-ray}
        spec:
          enableServiceLinks: false
          hostIPC: true
          containers:
            - name: ranks
              # KubeRay adds probes of Ray's dashboard agent, which comes with the image's `ray` extra.
              image: tgi-hpu:gaudi # the same image as the head's
              command: [bash, -c, eval "$KUBERAY_GEN_RAY_START_CMD"]
              resources:
                limits: {cpu: 64, memory: 512Gi, habana.ai/gaudi: 8, hugepages-2Mi: 95000Mi}
              securityContext:
                capabilities:
                  add: [SYS_NICE]
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: tgi-hpu-data}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tgi-hpu-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 300Gi
---
apiVersion: v1
kind: Service
metadata:
  name: tgi-hpu-ray
spec:
  selector: {app: tgi-hpu-ray, ray.io/node-type: head}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Traffic between ranks is neither authenticated nor encrypted, so only the HTTP port is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tgi-hpu-ray
spec:
  podSelector:
    matchLabels: {app: tgi-hpu-ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tgi-hpu-ray}
    - ports:
        - port: http
