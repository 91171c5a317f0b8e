# Like local.yaml, but for batches that read into and write from the memory of GPU 0.
accelerator: {profile: CUDA}
runtime: {accel_id: 0}
storage:
  resources:
    - id: drive
      type: nvme
      # The path is relative to this file's directory. For a mounted drive, name a directory inside
      # it and leave `create` out, so that a failed mount is an error.
      provider: {type: directory, paths: [data/local], create: true}
  resolvers:
    - {id: files, type: local-file, scheme: file}
  datapaths:
    - {id: io, type: local-nvme}
  backends:
    - {id: local, contract: ext4-local-nvme, resource: drive, resolver: files, datapath: io}
