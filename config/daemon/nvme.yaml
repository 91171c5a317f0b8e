# A daemon, run as root, for two GPUs and two NVMe drives that hold ext4.
# Put in your own PCI addresses: `lspci -D -d ::0108` lists them.
grpc:
  endpoint: unix:/run/tutti/daemon.sock
accelerators:
  - {accel_id: -1, view_root: /run/tutti/host}
  - {accel_id: 0, view_root: /run/tutti/gpu0}
  - {accel_id: 1, view_root: /run/tutti/gpu1}
nvmes:
  - device_id: 0
    pci_addr: "0000:c1:00.0"
    backing_mount_path: /mnt/tutti/drive0
  - device_id: 1
    pci_addr: "0000:c2:00.0"
    backing_mount_path: /mnt/tutti/drive1
    allowed_accel_ids: [-1, 1]
queue_pool: {default_per_client: 4, max_per_client: 32}
lease:
  heartbeat_interval_sec: 10
  timeout_sec: 30
  state_file: /run/tutti/leases
