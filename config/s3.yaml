# Objects in S3, or in a store that speaks its protocol. URIs: s3://bucket/key
# The credentials, the region and the endpoint come from the AWS_* variables.
storage:
  resources:
    # With `bucket`, and perhaps `prefix`, URIs are s3://key, and reach nothing else.
    - {id: buckets, type: s3, timeout_seconds: 5}
  resolvers:
    - {id: keys, type: s3, scheme: s3}
  datapaths:
    - {id: http, type: s3}
  backends:
    - {id: s3, contract: s3, resource: buckets, resolver: keys, datapath: http}
