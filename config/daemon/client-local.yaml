# A runtime that leases drive 0 from the daemon that directories.yaml configures.
#   tutti bench kv -c config/daemon/client-local.yaml
storage:
  resources:
    - id: drive
      type: nvme
      provider: {type: nvme-service, endpoint: "unix:data/daemon.sock"}
      allocation: {selection: explicit, device_ids: [0], queues_per_controller: 8}
  resolvers:
    - {id: files, type: local-file, scheme: file}
  datapaths:
    - {id: io, type: local-nvme}
  backends:
    - {id: local, contract: ext4-local-nvme, resource: drive, resolver: files, datapath: io}
