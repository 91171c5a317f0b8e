plugins: {dirs: [target/debug]}
storage:
  resources: [{id: disks, type: mirror-dirs, dirs: [data/main, data/backup]}]
  resolvers: [{id: names, type: mirror, scheme: mirror}]
  datapaths: [{id: io, type: mirror}]
  backends: [{id: safe, contract: mirror, resource: disks, resolver: names, datapath: io}]
