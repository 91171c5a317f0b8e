"""Reads and writes striped objects as docs/reference/formats/striped.md says, with none of our code.

shards.py bare|described NAME UNIT ROTATION DIRECTORY...  stores standard input
shards.py read NAME UNIT ROTATION DIRECTORY...            checks an object and prints its bytes
"""

import json
import os
import sys
from pathlib import Path

action, name = sys.argv[1:3]
unit, rotation = map(int, sys.argv[3:5])
folders = [Path(directory) / "striped" for directory in sys.argv[5:]]
count = len(folders)


def place(offset):
    return (offset // unit + rotation) % count, offset // (unit * count) * unit + offset % unit


def shard_length(size):
    return -(-size // (unit * count)) * unit


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def fields(identity, shard, size):
    geometry = {"shard": shard, "shards": count, "unit": unit, "rotation": rotation}
    return {"id": identity, **geometry, "size": size, "resizing": False}


def write(data):
    shards = [bytearray(shard_length(len(data))) for _ in folders]
    for offset, byte in enumerate(data):
        shard, at = place(offset)
        shards[shard][at] = byte
    identity = os.urandom(16).hex()
    for index, folder in enumerate(folders):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.shard{index}").write_bytes(shards[index])
        if action == "described":
            text = json.dumps(fields(identity, index, len(data)))
            # Records of both versions must be read, even within one object.
            version, covered = [(1, text), (2, f"tutti-stripe 2 {text}")][index % 2]
            line = f"tutti-stripe {version} {crc32c(covered.encode()):08x} {text}"
            (folder / f"{name}.stripe").write_text(line.ljust(255) + "\n")


def descriptor(folder):
    line = (folder / f"{name}.stripe").read_bytes()
    kind, version, crc, text = line.rstrip().split(b" ", 3)
    assert (len(line), kind, version) == (256, b"tutti-stripe", b"2")
    assert int(crc, 16) == crc32c(b"tutti-stripe 2 " + text)
    return json.loads(text)


def read():
    first, shards = descriptor(folders[0]), []
    for index, folder in enumerate(folders):
        assert descriptor(folder) == fields(first["id"], index, first["size"])
        with (folder / f"{name}.shard{index}").open("rb", buffering=0) as file:
            # Tutti C++ refuses holes and unwritten extents. This comes first, as reading hides them.
            written = file.seek(0, os.SEEK_HOLE) if first["size"] else 0
            file.seek(0)
            shards.append(file.read())
        assert written == len(shards[index]) == shard_length(first["size"]), (index, written)
    places = map(place, range(len(shards[0]) * count))
    padded = bytes(shards[shard][at] for shard, at in places)
    assert not any(padded[first["size"] :])
    return padded[: first["size"]]


if action == "read":
    sys.stdout.buffer.write(read())
else:
    write(sys.stdin.buffer.read())
