"""Other users of the machine."""

import os
import tempfile
from pathlib import Path

import pytest

OWNER, OTHER, GROUP = 61001, 61002, 61003

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two other users")


@pytest.fixture
def as_users(run):
    """Runs a program in which `as_user` forks, beside a store and its socket that `OWNER` has open."""

    def as_users(mode, program):
        with tempfile.TemporaryDirectory() as directory:
            os.chown(directory, OWNER, GROUP)
            Path(directory).chmod(mode)
            run(f"""
                from tutti_storage import _native
                import traceback
                d = {directory!r}
                def become(uid, groups):
                    os.setgroups(groups); os.setgid(uid); os.setuid(uid); os.umask(0)
                def as_user(uid, groups, work):
                    if child := os.fork():
                        assert os.waitpid(child, 0)[1] == 0
                        return
                    try:
                        become(uid, groups); work(); os._exit(0)
                    except BaseException:
                        traceback.print_exc(); os._exit(1)
                def is_denied(call):
                    try: call()
                    except PermissionError: return True
                    return False
                def fill():
                    with tutti.Store(d, "8MiB") as store: assert store.put(["k"], [b"secret"]) == [True]
                def share():
                    return tutti.Store(d)
                def attach():
                    return _native.Lookups([d + "/kv.sock"], 30).contains("", [b"k"])
                as_user({OWNER}, [{GROUP}], fill)
                {program}
            """)

    return as_users


@pytest.mark.parametrize("mode", [0o755, 0o777, 0o2777, 0o770])
def test_another_user_can_use_neither_the_files_nor_the_socket(as_users, mode):
    as_users(
        mode,
        f"""
                def look():
                    assert is_denied(lambda: tutti.Store(d, read_only=True)) and is_denied(attach)
                    assert all(is_denied(lambda: open(f"{{d}}/{{name}}")) for name in names)
                owner, names = share(), os.listdir(d)
                assert len(names) == 4
                as_user({OTHER}, [], look)
        """,
    )


@pytest.mark.parametrize("mode", [0o2777, 0o770])
def test_the_directorys_group_shares_the_store_and_its_socket(as_users, mode):
    as_users(
        mode,
        f"""
                def use():
                    with tutti.Store(d) as store:
                        assert store.get(["k"], [bytearray(6)]) == [True]
                        assert store.put(["more"], [bytes(1 << 20)]) == [True]
                def ask():
                    assert attach() == [True]
                as_user({OTHER}, [{GROUP}], use)
                as_user({OWNER}, [{GROUP}], use)
                owner = share()
                as_user({OTHER}, [{GROUP}], ask)
        """,
    )
