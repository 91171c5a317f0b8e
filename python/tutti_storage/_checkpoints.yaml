# The runtime that reads checkpoints from any path. A file that is cached is read from the page cache.
storage:
  resources: [{id: root, type: nvme, provider: {type: directory, paths: [/], read_only: true}}]
  resolvers: [{id: root, type: local-file, scheme: file, config: {page_cache: true}}]
  datapaths: [{id: root, type: local-nvme}]
  backends: [{id: root, contract: ext4-local-nvme, resource: root, resolver: root, datapath: root}]
