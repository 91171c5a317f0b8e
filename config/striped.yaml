# Each object is striped over all the drives. URIs: striped://name
storage:
  resources:
    - id: drives
      type: nvme
      # One directory on each drive, always in the same order. Paths are relative to this file's
      # directory. For mounted drives, name a directory inside each and leave `create` out, so
      # that a failed mount is an error.
      provider:
        type: directory
        paths: [data/striped0, data/striped1, data/striped2, data/striped3]
        create: true
  resolvers:
    - {id: shards, type: striped-file, scheme: striped}
  datapaths:
    - {id: io, type: striped-local-nvme}
  backends:
    - id: striped
      contract: striped-local-nvme
      resource: drives
      resolver: shards
      datapath: io
      config: {stripe_unit: 512KiB}
