"""Reads the PCI drive of the daemon at argv[1], whose block device is argv[2], in every form."""

import os
import sys

from wire import Client, values

client, here = Client(sys.argv[1]), os.getcwd()
view = f"{here}/host/zero"
sizes = {"namespace_id": 1, "page_size": 4096, "queue_depth": 1024, "bar0_size": 16384}
terms = {"max_data_size": 128 << 10, "heartbeat_interval_sec": 10, "lease_timeout_sec": 30}
current = {
    "pci_bdf": "0000:c1:00.0",
    "chrdev_minor": 5,
    "chrdev_path": "/dev/zero",
    "block_path": sys.argv[2],
    "backing_mount_path": f"{here}/mnt",
    "logical_block_size": 4096,
    "logical_block_size_log": 12,
    "controller_queue_capacity": 128,
    "allowed_accel_ids": [-1],
    **sizes,
    **terms,
}
legacy = {
    "pci_addr": "0000:c1:00.0",
    "snvme_dev_path": "/dev/zero",
    "blk_size": 4096,
    "blk_size_log": 12,
    **sizes,
}

budget = {"max_user_qid": 136, "kernel_io_qps": 8, "available_queues": 128, "available": True}
assert values(client.call("ListNvmeResources").resources[0]) == current | budget

grant = client.call("AcquireNvmeSlices", accel_id=-1)
assert values(grant.slices[0]) == current | {"accel_id": -1, "view_path": view, "granted_queues": 4}
client.call("Release", allocation_id=grant.allocation_id)

device = values(client.call("ListDevices").devices[0])
assert [values(gpu) for gpu in device.pop("allowed_gpus")] == [
    {"cuda_device": -1, "mount_path": view}
]
assert device == legacy | {"max_user_qid": 136}

grant = values(client.call("Connect", cuda_device=-1))
client.call("Disconnect", allocation_id=grant.pop("allocation_id"))
assert grant == legacy | terms | {"mount_path": view, "granted_queues": 4}
