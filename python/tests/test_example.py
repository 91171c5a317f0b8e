"""The transformers example."""

import sys

import pytest
from helpers import REPOSITORY, run_command


def test_a_restored_cache_gives_identical_logits(device, tmp_path):
    pytest.importorskip("transformers")
    small = ["--model", "distilbert/distilgpt2"] if device.type == "cpu" else ["--random-layers=2"]
    command = [sys.executable, REPOSITORY / "examples/prefix_cache.py", *small]
    command += ["--tokens=768", f"--device={device}"]
    done = run_command(command, tmp_path)
    if "couldn't connect to" in done.stderr:
        pytest.skip("needs the model hub")
    assert done.returncode == 0 and "are identical" in done.stdout, done.stderr
    assert list(tmp_path.iterdir()) == []
