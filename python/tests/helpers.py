"""What several test files share, besides the fixtures of `conftest.py`."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
# About a tenth of a second of a GPU's clock.
DELAY_CYCLES = 200_000_000


def on_backends(*names):
    """Limits the `location` fixture to these backends."""
    return pytest.mark.parametrize("location", names, indirect=True)


def run_command(command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def with_mount(mount, directory):
    """The start of a command that runs in its own namespace, after `mount` on `$0`, the directory."""
    prefix = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        f'{mount} && exec "$@"',
        directory,
    ]
    if not shutil.which("unshare") or run_command([*prefix, "true"], directory).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


class _Process(subprocess.Popen):
    @contextlib.contextmanager
    def stopped(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def other_process(*paths, name="kv"):
    """A process that has a store open. It is the owner, unless the store has one already."""
    program = f"""if True:
        import sys, tutti_storage
        with tutti_storage.Store(sys.argv[1:], "64MiB", name={name!r}):
            print(flush=True)
            sys.stdin.read()
    """
    command = [sys.executable, "-c", program, *paths]
    with _Process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_readable(descriptor):
    assert select.select([descriptor], [], [], 30)[0]


def random_tensor(torch, size, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator).to(device)
