# Two gateways, each with its own MiniCPM-o pipeline on two GPUs. See docs/deploy.md.
# The RayCluster fits the schema of KubeRay 1.7.0. This file has not been run.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: omni
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: omni-secrets}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray-head
            image: omni-runtime:0.1.0
            env:
              - {name: RAY_worker_niceness, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      labels: {pool: gpu}
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: omni-runtime:0.1.0
              env:
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "12", memory: 64Gi, nvidia.com/gpu: "2"}
              volumeMounts:
                - {name: models, mountPath: /models}
          volumes:
            # With a shared volume here, a new pod does not download the weights again.
            - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: omni-deploy
data:
  deploy.yaml: |
    base_config: minicpmo_4_5_2gpu
    stages:
      - {stage_id: 0, labels: {pool: gpu}}
      - {stage_id: 1, labels: {pool: gpu}}
      - {stage_id: 2, labels: {pool: gpu}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omni-gateway
spec:
  replicas: 2
  strategy:
    # A new gateway cannot start until an old one has given its GPUs back.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: omni-gateway}
  template:
    metadata:
      labels: {app: omni-gateway}
    spec:
      terminationGracePeriodSeconds: 90
      containers:
        - name: gateway
          image: omni-runtime:0.1.0
          command: [bash, -ec]
          args:
            # A Ray program must run on a node of its cluster, so the pod joins first.
            - |
              ray start --address omni-head-svc:6379 --num-cpus 0 --num-gpus 0 \
                --object-store-memory 1000000000
              exec omni-runtime serve --host 0.0.0.0 --port 8000 \
                --ray-address omni-head-svc:6379 --deploy-config /config/deploy.yaml
          env:
            - {name: RAY_worker_niceness, value: "0"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: omni-secrets, key: auth_token}
            - name: OMNI_RUNTIME_API_KEY
              valueFrom:
                secretKeyRef: {name: omni-secrets, key: api_key}
            # For a gated model. The gateway passes it on to its stages.
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: omni-secrets, key: hf_token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The first start downloads the weights.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # Long enough for a stage to restart by itself first.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 60
          resources:
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: omni-deploy}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: omni
spec:
  selector: {app: omni-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
