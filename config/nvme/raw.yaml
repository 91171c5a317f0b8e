# Drives with no filesystem, striped into one target of a fixed size. URI: raw://0
# At start-up, blank drives are labelled, and drives that hold other data are refused.
storage:
  resources:
    - id: drives
      type: nvme
      # Or by controller: `pci_addrs: ["0000:3b:00.0", "0000:5e:00.0"]`.
      provider:
        type: block
        paths: [/dev/disk/by-id/nvme-FIRST, /dev/disk/by-id/nvme-SECOND]
  resolvers:
    - {id: targets, type: raw-block, scheme: raw}
  datapaths:
    - {id: io, type: raw-nvme, config: {io_engine: auto}}
  backends:
    - id: raw
      contract: raw-nvme
      resource: drives
      resolver: targets
      datapath: io
      # With `striped: false`, the drives are raw://0, raw://1 and so on.
      config: {striped: true, stripe_unit: 512KiB}
