# A runtime that stripes over both drives of the daemon that directories.yaml configures.
#   tutti bench kv -c config/daemon/client-striped.yaml
storage:
  resources:
    - id: drives
      type: nvme
      provider: {type: nvme-service, endpoint: "unix:data/daemon.sock"}
      allocation: {selection: striped, device_ids: [0, 1], queues_per_controller: 8}
  resolvers:
    - {id: shards, type: striped-file, scheme: striped}
  datapaths:
    - {id: io, type: striped-local-nvme}
  backends:
    - {id: wide, contract: striped-local-nvme, resource: drives, resolver: shards, datapath: io}
