# Memory and a drive in one runtime; one batch may use both. URIs: memfs://name, file://name
storage:
  resources:
    - {id: ram, type: memory, config: {capacity_bytes: 4GiB}}
    - id: drive
      type: nvme
      provider: {type: directory, paths: [data/two-backends], create: true}
  resolvers:
    - {id: names, type: memfs, scheme: memfs}
    - {id: files, type: local-file, scheme: file}
  datapaths:
    - {id: copy, type: memfs}
    - {id: io, type: local-nvme}
  backends:
    - {id: hot, contract: memfs, resource: ram, resolver: names, datapath: copy}
    - {id: cold, contract: ext4-local-nvme, resource: drive, resolver: files, datapath: io}
