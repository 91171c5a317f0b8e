"""A stock gRPC client with the messages of Tutti C++, built without this project's .proto file.

It knows none of the fields from 100, as a client from before them would not.
"""

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is NUMBER:NAME:TYPE, and a type in brackets is repeated. Enums travel as int32.
MESSAGES = {
    "Empty": "",
    "AcceleratorInfo": "1:accel_id:int32 2:view_root:string",
    "AcceleratorListResponse": "1:accelerators:[AcceleratorInfo]",
    "NvmeResource": """1:device_id:int32 2:pci_bdf:string 3:chrdev_minor:int32
        4:chrdev_path:string 5:block_path:string 6:backing_mount_path:string
        7:namespace_id:uint32 8:page_size:uint32 9:logical_block_size:uint32
        10:logical_block_size_log:uint32 11:queue_depth:uint32 12:dstrd:uint32 13:bar0_size:uint64
        14:max_data_size:uint64 15:max_user_qid:uint32 16:kernel_io_qps:uint32
        17:controller_queue_capacity:uint32 18:max_queues_per_group:uint32
        19:reserved_queues:uint32 20:available_queues:uint32 21:allowed_accel_ids:[int32]
        22:available:bool 23:diagnostic:string 24:heartbeat_interval_sec:uint32
        25:lease_timeout_sec:uint32""",
    "NvmeResourceListResponse": "1:resources:[NvmeResource]",
    "AcquireNvmeSlicesRequest": """1:accel_id:int32 2:selection:int32 3:device_ids:[int32]
        4:queues_per_controller:int32 5:client_pid:uint32""",
    "NvmeSlice": """1:device_id:int32 2:accel_id:int32 3:pci_bdf:string 4:chrdev_minor:int32
        5:chrdev_path:string 6:block_path:string 7:backing_mount_path:string 8:view_path:string
        9:namespace_id:uint32 10:page_size:uint32 11:logical_block_size:uint32
        12:logical_block_size_log:uint32 13:queue_depth:uint32 14:dstrd:uint32 15:bar0_size:uint64
        16:max_data_size:uint64 17:controller_queue_capacity:uint32 18:granted_queues:uint32
        19:max_queues_per_group:uint32 20:allowed_accel_ids:[int32]
        21:heartbeat_interval_sec:uint32 22:lease_timeout_sec:uint32""",
    "AcquireNvmeSlicesResponse": """1:allocation_id:string 2:slices:[NvmeSlice]
        99:error_message:string""",
    "ReleaseRequest": "1:allocation_id:string",
    "ReleaseResponse": "1:success:bool 2:already_released:bool 3:error_message:string",
    "AdminNotice": "1:kind:int32 2:seconds_remaining:uint32 3:message:string",
    "HeartbeatMsg": "1:allocation_id:string 2:timestamp_ns:uint64 3:notice:AdminNotice",
    "AllowedGpu": "1:cuda_device:int32 2:mount_path:string",
    "DeviceInfo": """1:device_id:int32 2:pci_addr:string 3:snvme_dev_path:string
        4:namespace_id:uint32 5:page_size:uint32 6:blk_size:uint32 7:blk_size_log:uint32
        8:queue_depth:uint32 9:dstrd:uint32 10:bar0_size:uint64 11:max_user_qid:uint32
        12:max_queues_per_group:uint32 13:allowed_gpus:[AllowedGpu]""",
    "DeviceListResponse": "1:devices:[DeviceInfo]",
    "ConnectRequest": """1:device_id:int32 2:cuda_device:int32 3:num_queues:int32
        4:client_pid:uint32""",
    "ConnectResponse": """1:allocation_id:string 2:pci_addr:string 3:snvme_dev_path:string
        4:bar0_size:uint64 10:granted_queues:int32 20:namespace_id:uint32 21:page_size:uint32
        22:blk_size:uint32 23:blk_size_log:uint32 24:queue_depth:uint32 25:dstrd:uint32
        26:max_data_size:uint64 30:heartbeat_interval_sec:uint32 31:lease_timeout_sec:uint32
        32:mount_path:string 99:error_message:string""",
    "DisconnectRequest": "1:allocation_id:string 2:client_pid:uint32",
    "DisconnectResponse": "1:success:bool 2:error_message:string",
}

UNARY_RPCS = {
    "ListAccelerators": ("Empty", "AcceleratorListResponse"),
    "ListNvmeResources": ("Empty", "NvmeResourceListResponse"),
    "AcquireNvmeSlices": ("AcquireNvmeSlicesRequest", "AcquireNvmeSlicesResponse"),
    "Release": ("ReleaseRequest", "ReleaseResponse"),
    "ListDevices": ("Empty", "DeviceListResponse"),
    "Connect": ("ConnectRequest", "ConnectResponse"),
    "Disconnect": ("DisconnectRequest", "DisconnectResponse"),
}
SERVICE = "nvmeservice.NvmeService"
ALLOWED, EXPLICIT, STRIPED = range(3)
LEASE_REVOKED = 2
TIMEOUT_SECONDS = 60


def build_types():
    file = descriptor_pb2.FileDescriptorProto(name="wire", package="nvmeservice", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in (field.split(":") for field in fields.split()):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind[0] == "[" else field.LABEL_OPTIONAL
            kind = kind.strip("[]")
            if kind in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".nvmeservice.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    types = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: types[f"nvmeservice.{name}"] for name in MESSAGES}


TYPES = build_types()


class Client:
    def __init__(self, endpoint):
        # Each client has a connection of its own, and never goes through a proxy.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        if endpoint.startswith("unix:"):
            # gRPC would send the escaped path as the host name, which HTTP/2 in Rust refuses.
            options.append(("grpc.default_authority", "localhost"))
        self.channel = grpc.insecure_channel(endpoint, options)

    def raw(self, rpc, request):
        return self.channel.unary_unary(f"/{SERVICE}/{rpc}")(request, timeout=TIMEOUT_SECONDS)

    def call(self, rpc, **fields):
        request, response = (TYPES[name] for name in UNARY_RPCS[rpc])
        return response.FromString(self.raw(rpc, request(**fields).SerializeToString()))

    def heartbeats(self, *ids):
        """Sends one stream, with timestamps from 1."""
        beat = TYPES["HeartbeatMsg"]
        path = f"/{SERVICE}/Heartbeat"
        stream = self.channel.stream_stream(path, beat.SerializeToString, beat.FromString)
        beats = (beat(allocation_id=id, timestamp_ns=at) for at, id in enumerate(ids, 1))
        return list(stream(beats, timeout=TIMEOUT_SECONDS))

    def reserved_queues(self):
        return [drive.reserved_queues for drive in self.call("ListNvmeResources").resources]


def status_of(call, *arguments, **fields):
    try:
        call(*arguments, **fields)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def values(message):
    """The fields that are set."""
    return {field.name: value for field, value in message.ListFields()}
