"""The connector alone, with no LMCache."""

import contextlib
import select

import pytest
import tutti_storage as tutti
from helpers import other_process, wait_readable, wait_until
from tutti_storage.lmcache import TuttiConnector


def open_connector(path, **options):
    return contextlib.closing(TuttiConnector(path, "8MiB", **options))


def completion(connector, batch):
    """Whether the only batch under way succeeded, its message, and each key's result."""
    wait_readable(connector.event_fd())
    [(number, *rest)] = connector.drain_completions()
    assert number == batch
    return rest


def finish(connector, batch):
    return completion(connector, batch)[2]


def test_each_batch_signals_the_descriptor_once(tmp_path):
    connector = TuttiConnector(tmp_path, "8MiB")

    def ended(batch):
        found = completion(connector, batch)
        assert not select.select([connector.event_fd()], [], [], 0)[0]
        return found

    assert ended(connector.submit_batch_set(["a"], [memoryview(b"value")])) == [True, "", [True]]
    assert ended(connector.submit_batch_exists(["a", "b"])) == [True, "", [True, False]]
    views = [memoryview(bytearray(size)) for size in (5, 5, 4)]
    ok, message, hits = ended(connector.submit_batch_get(["a", "b", "a"], views))
    assert (ok, hits, views[0]) == (False, [True, False, False], b"value")
    assert "the buffer has 4" in message
    ok, message, stored = ended(connector.submit_batch_set(["c"], [memoryview(bytes(9 << 20))]))
    assert (ok, stored) == (False, [False]) and "raise the capacity" in message
    assert ended(connector.submit_batch_delete(["a", "b"])) == [True, "", [True, False]]
    connector.close()
    tutti.Store(tmp_path, "8MiB", name="lmcache").close()


def test_a_present_key_is_not_written_again(tmp_path):
    with open_connector(tmp_path) as connector:
        finish(connector, connector.submit_batch_set(["a", "b"], [memoryview(b"1")] * 2))
        views = [memoryview(value) for value in [b"1", b"longer", b"new"]]
        assert finish(connector, connector.submit_batch_set(["a", "b", "c"], views)) == [True] * 3
        assert connector._store.statistics()["puts"] == 4
        into = [memoryview(bytearray(len(view))) for view in views]
        assert finish(connector, connector.submit_batch_get(["a", "b", "c"], into)) == [True] * 3
        assert into == views


@pytest.mark.parametrize(
    "first, second, is_hit",
    [("v1", "v1", True), ("v1", "v2", False), (None, None, False), ("", "", False)],
)
def test_only_named_weights_hit_after_a_restart(tmp_path, caplog, first, second, is_hit):
    with open_connector(tmp_path, namespace=first) as connector:
        finish(connector, connector.submit_batch_set(["a"], [memoryview(b"1")]))
        assert finish(connector, connector.submit_batch_exists(["a"])) == [True]
    assert caplog.text.count("set `namespace`") == (not first)
    with open_connector(tmp_path, namespace=second) as connector:
        assert finish(connector, connector.submit_batch_exists(["a"])) == [is_hit]


@pytest.mark.parametrize("namespace", ["", "v1"])
def test_values_under_lmcaches_bare_keys_are_not_served(tmp_path, namespace):
    with tutti.Store(tmp_path, "8MiB", name="lmcache", namespace=namespace) as store:
        store.put(["a"], [b"of any dtype"])
    with open_connector(tmp_path, namespace=namespace) as connector:
        assert finish(connector, connector.submit_batch_exists(["a"])) == [False]


def test_a_namespace_must_be_a_string(tmp_path):
    with pytest.raises(tutti.InvalidArgumentError, match="write it as a string"):
        TuttiConnector(tmp_path, "8MiB", namespace=0)


@pytest.mark.parametrize("namespace", [None, ""])
def test_a_bucket_needs_a_namespace(tmp_path, namespace):
    with pytest.raises(tutti.InvalidArgumentError, match="`remote` needs `namespace`"):
        TuttiConnector(tmp_path, "8MiB", namespace=namespace, remote="s3://bucket/prefix")
    assert not any(tmp_path.iterdir())


def test_the_gate_must_be_a_boolean(tmp_path):
    with pytest.raises(tutti.InvalidArgumentError, match="write true or false"):
        TuttiConnector(tmp_path, "8MiB", admission_gate="false")


@pytest.mark.parametrize("options", [{}, {"admission_gate": False}])
def test_a_refused_object_misses_until_it_is_offered_again(tmp_path, options):
    views = [memoryview(bytes(64 << 10))]
    with open_connector(tmp_path, **options) as connector:
        # A loop over twice the capacity never hits, which closes the gate.
        for number in 2 * list(range(256)):
            assert finish(connector, connector.submit_batch_set([str(number)], views)) == [True]
        for is_stored in (bool(options), True):
            assert finish(connector, connector.submit_batch_set(["new"], views)) == [True]
            assert finish(connector, connector.submit_batch_exists(["new"])) == [is_stored]


def test_an_expired_object_misses_and_is_written_again(tmp_path):
    views = [memoryview(bytearray(b"1"))]
    with open_connector(tmp_path, ttl="50ms") as connector:
        finish(connector, connector.submit_batch_set(["a"], views))
        wait_until(lambda: finish(connector, connector.submit_batch_exists(["a"])) == [False])
        assert finish(connector, connector.submit_batch_get(["a"], views)) == [False]
        finish(connector, connector.submit_batch_set(["a"], views))
        assert connector._store.statistics()["puts"] == 2


def test_a_missing_directory_is_not_made(tmp_path):
    with pytest.raises(tutti.NotReadyError, match="kv does not exist; mount the drive"):
        TuttiConnector(tmp_path / "kv", "8MiB")
    (tmp_path / "a").mkdir()
    with open_connector([tmp_path / "kv", str(tmp_path / "a")]) as connector:
        assert finish(connector, connector.submit_batch_set(["a"], [memoryview(b"1")])) == [True]
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_servers_share_a_store_and_outlive_its_owner(tmp_path):
    into = memoryview(bytearray(5))
    with (
        other_process(tmp_path, name="lmcache") as owner,
        open_connector(tmp_path, namespace="v1") as first,
        open_connector(tmp_path, namespace="v1") as second,
    ):
        for connector in (first, second):
            batch = connector.submit_batch_set(["a"], [memoryview(b"value")])
            assert finish(connector, batch) == [True]
        assert second._store.statistics()["puts"] == 1
        owner.kill()
        wait_until(lambda: finish(second, second.submit_batch_get(["a"], [into])) == [True])
        assert into == b"value"
        assert finish(second, second.submit_batch_delete(["a"])) == [True]
        assert finish(first, first.submit_batch_exists(["a"])) == [False]


def test_batches_miss_and_fail_while_the_owner_is_stopped(tmp_path):
    views = [memoryview(bytearray(b"1"))]
    with other_process(tmp_path, name="lmcache") as owner, open_connector(tmp_path) as connector:
        finish(connector, connector.submit_batch_set(["a"], views))
        with owner.stopped():
            assert finish(connector, connector.submit_batch_exists(["a"])) == [False]
            assert finish(connector, connector.submit_batch_get(["a"], views)) == [False]
            ok, message, stored = completion(connector, connector.submit_batch_set(["b"], views))
            assert (ok, stored) == (False, [False]) and "does not answer" in message
        wait_until(lambda: finish(connector, connector.submit_batch_exists(["a"])) == [True])


@pytest.mark.parametrize("version", ["0.5.5", "0.6.0", "unknown"])
def test_an_lmcache_that_may_reuse_held_memory_is_refused(run, tmp_path, version):
    program = f"""
        import types
        from tutti_storage.lmcache import TuttiConnector
        sys.modules["lmcache"] = types.SimpleNamespace(__version__={version!r})
        TuttiConnector(".", "8MiB")
    """
    assert f"this is {version}; run `pip install" in run(program, status=1).stderr
    assert not any(tmp_path.iterdir())
