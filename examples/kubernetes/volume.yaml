# One node's drive as a volume. Set the node's name, the path and the two sizes.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: tutti-local
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: tutti-gpu-node-1
spec:
  storageClassName: tutti-local
  # Kubernetes does not enforce this size. The connector's `capacity` is the limit.
  capacity: {storage: 550Gi}
  # This allows one node, and any number of pods on it.
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Retain
  # A directory inside the drive, so that no pod starts while the drive is unmounted.
  local: {path: /mnt/nvme0/kv}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/hostname, operator: In, values: [gpu-node-1]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tutti-cache
spec:
  storageClassName: tutti-local
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 550Gi}
