# Any 2 of these 6 drives can be lost. URIs: ec://name
storage:
  resources:
    - id: drives
      type: nvme
      # One directory on each drive, always in the same order. Paths are relative to this file's
      # directory. For mounted drives, name a directory inside each and leave `create` out.
      provider:
        type: directory
        paths: [data/ec0, data/ec1, data/ec2, data/ec3, data/ec4, data/ec5]
        create: true
  resolvers:
    - {id: names, type: erasure-file, scheme: ec}
  datapaths:
    - {id: io, type: erasure-nvme}
  backends:
    - id: safe
      contract: erasure-nvme
      resource: drives
      resolver: names
      datapath: io
      config: {data_shards: 4, parity_shards: 2, stripe_unit: 64KiB}
