# A daemon that needs no root and no NVMe. Its two drives are directories under config/daemon/data.
#   tutti daemon --config config/daemon/directories.yaml
grpc:
  endpoint: unix:data/daemon.sock
accelerators:
  - {accel_id: -1, view_root: data/views/host} # Clients with no GPU.
  - {accel_id: 0, view_root: data/views/gpu0}
nvmes:
  # For a mounted drive, name a directory inside it and leave `create` out, so that a failed mount
  # is an error.
  - {device_id: 0, backing_mount_path: data/leased0, create: true}
  - {device_id: 1, backing_mount_path: data/leased1, create: true}
