"""Drives every RPC of the daemon at argv[1], which has the tests' usual config."""

import os
import re
import sys
import time

from google.protobuf import descriptor_pool
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from wire import (
    ALLOWED,
    EXPLICIT,
    LEASE_REVOKED,
    SERVICE,
    STRIPED,
    TYPES,
    UNARY_RPCS,
    Client,
    status_of,
    values,
)

client = Client(sys.argv[1])
is_unix = sys.argv[1].startswith("unix:")
here, pid = os.getcwd(), os.getpid()


def acquire(selection, device_ids, accel_id=0, client_pid=pid, **fields):
    fields |= {"accel_id": accel_id, "client_pid": client_pid}
    return client.call("AcquireNvmeSlices", selection=selection, device_ids=device_ids, **fields)


def release(allocation_id):
    answer = client.call("Release", allocation_id=allocation_id)
    assert answer.success != bool(answer.error_message)
    return answer.success, answer.already_released


def lists():
    found = [(one.accel_id, one.view_root) for one in client.call("ListAccelerators").accelerators]
    assert found == [(-1, f"{here}/host"), (0, f"{here}/gpu0")]
    # A directory has no PCI facts.
    assert values(client.call("ListNvmeResources").resources[2]) == {
        "device_id": 2,
        "backing_mount_path": f"{here}/d2",
        "logical_block_size": 4096,
        "logical_block_size_log": 12,
        "max_user_qid": 128,
        "controller_queue_capacity": 128,
        "available_queues": 128,
        "allowed_accel_ids": [0],
        "available": True,
        "heartbeat_interval_sec": 1,
        "lease_timeout_sec": 600,
    }
    devices = client.call("ListDevices").devices
    assert [device.device_id for device in devices] == [0, 1, 2]
    assert [gpu.mount_path for gpu in devices[2].allowed_gpus] == [f"{here}/gpu0/dir2"]


def leases():
    grants = [
        acquire(ALLOWED, [], accel_id=-1),
        acquire(EXPLICIT, [2], queues_per_controller=99),
        acquire(STRIPED, [2, 0, 1], queues_per_controller=5),
    ]
    slices = [[(one.device_id, one.granted_queues) for one in grant.slices] for grant in grants]
    assert slices == [[(0, 4)], [(2, 32)], [(2, 5), (0, 5), (1, 5)]]
    assert os.readlink(grants[2].slices[0].view_path) == f"{here}/d2/ACCEL0"
    assert client.reserved_queues() == [9, 5, 37]
    ids = [grant.allocation_id for grant in grants]
    assert all(re.fullmatch("[0-9a-f]{32}", id) for id in ids)
    echoes = [values(echo) for echo in client.heartbeats(*ids)]
    assert echoes == [{"allocation_id": id, "timestamp_ns": at} for at, id in enumerate(ids, 1)]
    for id in ids:
        assert [release(id), release(id)] == [(True, False), (True, True)]
    for id in ["", "0" * 32, ids[0][:31], "\N{SNOWMAN}" * 32]:
        assert release(id) == (False, False)
    for id in [ids[0], "unknown"]:
        assert [echo.notice.kind for echo in client.heartbeats(id, id)] == [LEASE_REVOKED]


def legacy():
    grant = client.call("Connect", device_id=1, cuda_device=0, num_queues=3, client_pid=pid)
    assert (grant.granted_queues, grant.mount_path) == (3, f"{here}/gpu0/dir1")
    assert client.reserved_queues() == [0, 3, 0]
    assert "device 9 is unknown" in client.call("Connect", device_id=9).error_message
    # On a Unix socket the claim counts for nothing, and this process is the owner.
    answer = client.call("Disconnect", allocation_id=grant.allocation_id, client_pid=pid + 1)
    assert (answer.success, "belongs to PID" in answer.error_message) == (is_unix, not is_unix)
    assert client.call("Disconnect", allocation_id=grant.allocation_id, client_pid=pid).success
    assert not client.call("Disconnect", allocation_id="unknown", client_pid=pid).success


def a_client_with_no_pid():
    grant = acquire(EXPLICIT, [0], client_pid=0)
    if is_unix:
        # The reaper comes by, and finds the process that the kernel named.
        time.sleep(1.5)
    while not is_unix and client.reserved_queues() != [0, 0, 0]:
        time.sleep(0.05)
    assert release(grant.allocation_id) == (True, not is_unix)


def bad_requests():
    held = acquire(EXPLICIT, [1])
    for selection, ids, fields, cause in [
        (7, [0], {}, "mode 7 is unknown"),
        (ALLOWED, [0], {}, "name none"),
        (EXPLICIT, [], {}, "name one"),
        (STRIPED, [0], {}, "from 2 to 256"),
        (STRIPED, range(257), {}, "from 2 to 256"),
        (STRIPED, [0, 1, 0], {}, "named twice"),
        (STRIPED, [0, -1], {}, "device -1 is unknown"),
        (STRIPED, [0, 2], {"accel_id": -1}, "does not allow"),
        (STRIPED, [0, 1], {"queues_per_controller": 13}, "13 are needed"),
        (EXPLICIT, [0], {"accel_id": 5}, "accelerator 5 is unknown"),
    ]:
        answer = acquire(selection, ids, **fields)
        assert values(answer).keys() == {"error_message"} and cause in answer.error_message, answer
    assert status_of(acquire, STRIPED, range(100_000)) == StatusCode.OUT_OF_RANGE
    assert status_of(client.heartbeats, "a" * 100_000) == StatusCode.OUT_OF_RANGE
    for rpc in ["AcquireNvmeSlices", "Release", "Connect", "Disconnect"]:
        assert status_of(client.raw, rpc, b"\x0a\xff") == StatusCode.INTERNAL
    assert status_of(client.raw, "Nonesuch", b"") == StatusCode.UNIMPLEMENTED
    assert client.reserved_queues() == [0, 4, 0]
    release(held.allocation_id)


def health_and_reflection():
    for service in ["", SERVICE]:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(client.channel).Check(request)
        assert answer.status == answer.SERVING
    database = ProtoReflectionDescriptorDatabase(client.channel)
    assert SERVICE in database.get_services()
    pool = descriptor_pool.DescriptorPool(database)
    assert set(pool.FindServiceByName(SERVICE).methods_by_name) == {*UNARY_RPCS, "Heartbeat"}

    def shape(field):
        kind = field.TYPE_INT32 if field.type == field.TYPE_ENUM else field.type
        return field.number, field.name, kind, field.is_repeated

    for name, ours in TYPES.items():
        theirs = pool.FindMessageTypeByName(f"nvmeservice.{name}").fields
        shared = {shape(field) for field in theirs if field.number < 100}
        assert shared == set(map(shape, ours.DESCRIPTOR.fields)), name


for check in [lists, leases, legacy, a_client_with_no_pid, bad_requests, health_and_reflection]:
    check()
    assert client.reserved_queues() == [0, 0, 0], check.__name__
