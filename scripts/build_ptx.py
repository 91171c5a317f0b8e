#!/usr/bin/env python3
"""Compiles each CUDA source to the PTX beside it, so that building Tutti needs no CUDA toolkit.

Needs the packages in .ci/requirements.txt, and no GPU. With --check it changes nothing, and
fails if any PTX is out of date.
"""

import argparse
import ctypes
import sys
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [
    "host/src/gpu/ring/kernel.cu",
    "host/conformance/kernels/src/kernels.cu",
    "plugins/erasure/codec/src/cuda/kernel.cu",
    "seal/porep/src/poseidon/kernel.cu",
]
OPTIONS = [b"--gpu-architecture=compute_75", b"--std=c++17"]


def load_nvrtc() -> ctypes.CDLL:
    """The pinned compiler, since another version would give other text."""
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    """The program's `PTX` or `ProgramLog`."""
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def compile_source(nvrtc: ctypes.CDLL, source: Path) -> str:
    program = ctypes.c_void_p()
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    if (log := fetch(nvrtc, program, "ProgramLog")) or failed:
        sys.exit(f"{source} does not compile cleanly:\n{log}")
    return fetch(nvrtc, program, "PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare and do not write")
    check = parser.parse_args().check
    nvrtc = load_nvrtc()
    for name in SOURCES:
        output = (ROOT / name).with_suffix(".ptx")
        ptx = compile_source(nvrtc, ROOT / name)
        if not check:
            output.write_text(ptx)
        elif output.read_text() != ptx:
            sys.exit(f"{output} is out of date; run scripts/build_ptx.py")


if __name__ == "__main__":
    main()
