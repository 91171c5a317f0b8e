"""As root, connects to the Unix socket at argv[1] as several users."""

import os
import sys

from grpc import StatusCode
from wire import Client, status_of


def connect(uid):
    """The kernel records who a peer is when it connects."""
    client = Client(sys.argv[1])
    os.seteuid(uid)
    client.reserved_queues()
    os.seteuid(0)
    return client


root, owner, owner_again, other = map(connect, [0, 61001, 61001, 61002])
for entitled in [owner_again, root]:
    id = owner.call("AcquireNvmeSlices").allocation_id
    for rpc in ["Release", "Disconnect"]:
        answer = other.call(rpc, allocation_id=id)
        assert not answer.success and "another user" in answer.error_message
    assert status_of(other.heartbeats, id) == StatusCode.PERMISSION_DENIED
    assert root.reserved_queues() == [4, 0, 0]
    answer = entitled.call("Release", allocation_id=id)
    assert answer.success and not answer.already_released
