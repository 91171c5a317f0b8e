# Two vLLM replicas that share one cache. The volume places both on its node, which needs two GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    # One replica serves while the other is replaced. With a spare GPU, swap these two numbers.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # The Service would otherwise set VLLM_PORT, which vLLM reads as one of its own settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: vllm
          # Built from the Dockerfile in this directory.
          image: registry.example.com/vllm-tutti:1
          command: [vllm, serve]
          args:
            - Qwen/Qwen2.5-7B-Instruct
            # This is part of the model's fingerprint, so replicas must agree on it to share blocks.
            - --max-model-len=32768
            # Without this, vLLM kills its workers at a stop, and their last saves may be lost.
            - --shutdown-timeout=30
            - --kv-transfer-config
            - |
              {
                "kv_connector": "TuttiConnector", "kv_connector_module_path": "tutti_storage.vllm", "kv_role": "kv_both",
                "kv_connector_extra_config": {"path": "/mnt/nvme0/kv", "capacity": "500GiB"}
              }
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          lifecycle:
            # Gives the Service time to stop sending requests to this pod.
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            # The replicas find each other through a socket in this directory, and share nothing else.
            - {name: cache, mountPath: /mnt/nvme0/kv}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: tutti-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
