"""`load_safetensors` must raise a Tutti error, or give what the format's own library gives.

The first byte of the input is the length of the data, and the rest is the header. After a first
byte of 255 the rest is the whole file, and after 254 it is the index of a sharded checkpoint. The
header's parser is native code, which gives the fuzzer no guidance, so after a first byte of 128 to
253 the rest chooses dtypes and shapes, and the offsets are made to fit them.
"""

import json
import math
import os
import sys
import tempfile
from pathlib import Path

import atheris
import safetensors.torch
import torch

with atheris.instrument_imports(include=["tutti_storage"]):
    import tutti_storage as tutti

SHAPES, INDEX, WHOLE = 128, 254, 255
DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
BITS = {dtype: bits for bits, dtypes in DTYPES_BY_BITS.items() for dtype in dtypes.split()}
LENGTHS = [0, 0, 1, 1, 2, 2, 3, 4, 1 << 31, 1 << 32, 1 << 60, (1 << 63) - 1, 1 << 63]


def framed(header: bytes, data_bytes: int) -> bytes:
    return len(header).to_bytes(8, "little") + header + bytes(at % 251 for at in range(data_bytes))


@atheris.instrument_func  # type: ignore[untyped-decorator]
def shaped(choices: bytes) -> bytes:
    header, end = {}, 0
    for name, tensor in enumerate(choices.split(b",")[:3]):
        dtype = list(BITS)[sum(tensor[:1]) % len(BITS)]
        shape = [LENGTHS[choice % len(LENGTHS)] for choice in tensor[1:5]]
        start, end = end, end + math.prod(shape) * BITS[dtype] // 8 % 4096
        header[str(name)] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return framed(json.dumps(header).encode(), end)


def seed(dtype: str, shape: list[int], data_bytes: int) -> bytes:
    header = {
        "a": {"dtype": dtype, "shape": shape, "data_offsets": [0, data_bytes]},
        "b": {"dtype": "U8", "shape": [], "data_offsets": [data_bytes, data_bytes + 1]},
        "__metadata__": {"format": "pt"},
    }
    return bytes([data_bytes + 1]) + json.dumps(header, separators=(",", ":")).encode()


SHARD = framed(seed("U8", [1], 1)[1:], 2)
SEEDS = [
    *(seed(dtype, [2, 4], bits) for dtype, bits in BITS.items()),
    bytes([SHAPES]) + b"\x00\x04\x07,\x10\x00\x08\x04,\x04",
    bytes([WHOLE]) + SHARD,
    bytes([INDEX]) + rb'{"weight_map":{"a":"shard","b":"./\u0073hard","\ud83d\ude00":"x"}}',
    bytes([INDEX]) + rb'{"weight_map":{"a":"shard","b":"\ud83d\ude00"}}',
]


def described(tensors: dict[str, torch.Tensor]) -> dict[str, object]:
    return {
        name: (one.dtype, one.shape, one.numel() and one.reshape(-1).view(torch.uint8).tolist())
        for name, one in tensors.items()
    }


def check(folder: Path, data: bytes) -> None:
    if not data:
        return
    first, rest = data[0], data[1:]
    path = folder / ("index.json" if first == INDEX else "model.safetensors")
    if first >= INDEX:
        path.write_bytes(rest)
    else:
        path.write_bytes(shaped(rest) if first >= SHAPES else framed(rest, first))
    try:
        found = described(tutti.load_safetensors(path))
    except tutti.InternalError:
        raise
    except tutti.Error:
        return
    if first == INDEX:
        assert found == described(safetensors.torch.load(SHARD))
    else:
        assert found == described(safetensors.torch.load_file(path))


def main() -> None:
    if corpus := os.environ.get("TUTTI_FUZZ_CORPUS"):
        for number, contents in enumerate(SEEDS):
            Path(corpus, f"seed-{number}").write_bytes(contents)
    folder = Path(tempfile.mkdtemp())
    (folder / "shard").write_bytes(SHARD)
    atheris.Setup(sys.argv, lambda data: check(folder, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
