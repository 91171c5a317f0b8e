# Objects in host memory, gone when the process ends. URIs: memfs://name
storage:
  resources:
    - {id: ram, type: memory, config: {capacity_bytes: 4GiB}}
  resolvers:
    - {id: names, type: memfs, scheme: memfs}
  datapaths:
    - {id: copy, type: memfs}
  backends:
    - {id: scratch, contract: memfs, resource: ram, resolver: names, datapath: copy}
