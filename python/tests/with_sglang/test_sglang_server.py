"""Whole SGLang servers, each started by the manual's command."""

import pytest
import tutti_storage as tutti
from helpers import wait_until
from sglang_parent import FULL, PAGES, free_port, hit, statistics


def metric(server, name):
    lines = server.request("GET", "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def logprobs_of_a_device_hit(server):
    """On a CPU, SGLang's MLA gives other logprobs after any cached prefix, even with no storage."""
    server.generate(1, flush=False)
    stored, logprobs = server.generate(1)
    assert stored == 0
    return logprobs


def test_a_prefix_hits_after_a_restart_and_shows_in_the_metrics(serve, tmp_path):
    first = serve()
    stored, logprobs = first.generate(1)
    assert stored == 0
    with tutti.Store(tmp_path / "kv", name="sglang") as store:
        store.flush()
    first.kill()

    second = serve("llama", "--enable-metrics")
    wait_until(lambda: metric(second, "tutti_store_up") == 1)
    assert metric(second, "tutti_store_keys") == PAGES
    assert second.generate(1) == hit(logprobs)
    assert second.generate(2)[0] == 0
    assert metric(second, "sglang:prefetch_pgs_sum") == PAGES
    assert metric(second, "sglang:backup_pgs_sum") == PAGES


def test_a_sliding_window_hits(serve, tmp_path):
    server = serve("window")
    _, logprobs = server.generate(1)
    assert statistics(tmp_path / "kv")["keys"] > PAGES
    assert server.generate(1) == hit(logprobs)


def test_pages_that_sglang_copies_hit(serve):
    server = serve(interface_v1=0)
    _, logprobs = server.generate(1)
    assert server.generate(1) == hit(logprobs)


def test_mla_ranks_save_one_copy_and_agree_on_keys_after_an_update(serve, models, tmp_path):
    server = serve("mla", "--tp-size", "2")
    logprobs = logprobs_of_a_device_hit(server)
    assert server.generate(1) == hit(logprobs)
    counts = statistics(tmp_path / "kv")
    assert (counts["puts"], counts["hits"]) == (PAGES, 2 * PAGES)
    server.post("/update_weights_from_disk", model_path=str(models / "mla"))
    assert server.generate(1)[0] == 0
    assert server.generate(1) == hit(logprobs)


def test_each_node_of_an_mla_server_saves_to_its_own_drives(serve, tmp_path):
    (tmp_path / "far").mkdir()
    common = ["mla", "--tp-size", "2", "--nnodes", "2"]
    common += ["--dist-init-addr", f"127.0.0.1:{free_port()}"]
    serve(*common, "--node-rank", "1", path=tmp_path / "far", wait=False)
    server = serve(*common)
    logprobs = logprobs_of_a_device_hit(server)
    assert server.generate(1) == hit(logprobs)
    assert [statistics(tmp_path / name)["hits"] for name in ("kv", "far")] == [PAGES, PAGES]


def test_updated_weights_share_no_pages_with_the_old_ones(serve, command, models):
    updated, old = serve(wait=False), serve()
    _, before = updated.wait_until_ready().generate(1)

    updated.post("/update_weights_from_disk", model_path=str(models / "tuned"))
    stored, after = updated.generate(1)
    assert stored == 0 and after != pytest.approx(before, abs=1e-2)
    assert updated.generate(1) == hit(after)
    updated.generate(2)
    assert old.generate(1) == hit(before)
    assert old.generate(2)[0] == 0

    # Each server has had one update, but not the same one.
    old.post("/update_weights_from_disk", model_path=str(models / "llama"))
    assert old.generate(1) == (0, pytest.approx(before, abs=1e-4))

    # A backend that is attached later knows of the updates before it.
    assert updated.request("DELETE", "/hicache/storage-backend")[0] == 200
    assert attach(updated, command)[0] == 200
    assert updated.generate(1) == hit(after)


def test_kv_from_old_weights_is_not_saved_while_sglang_still_holds_it(serve, models, tmp_path):
    server = serve()
    server.generate(1, flush=False)
    wait_until(lambda: statistics(tmp_path / "kv")["puts"] == PAGES)
    server.post("/update_weights_from_disk", model_path=str(models / "tuned"), flush_cache=False)
    server.generate(2)
    assert statistics(tmp_path / "kv")["puts"] == PAGES
    assert server.log().count("call /flush_cache") == 1

    assert server.generate(1)[0] == 0
    assert server.generate(1)[0] == FULL


def test_every_call_that_may_change_weights_retires_the_pages(serve):
    server = serve()
    server.generate(1)
    server.post("/weights_checker", action="snapshot")
    for path, body in [
        ("/update_weight_version", {"new_version": "2"}),
        ("/begin_weight_update", {}),
        ("/end_weight_update", {}),
        ("/hicache/storage-backend/clear", {}),
        ("/weights_checker", {"action": "reset_tensors"}),
    ]:
        assert server.generate(1)[0] == FULL, path
        server.post(path, **body)
        assert server.generate(1)[0] == 0, path


def attach(server, command):
    words = command("llama", [], {})
    config = words[words.index("--hicache-storage-backend-extra-config") + 1]
    body = {"hicache_storage_backend_extra_config_json": config}
    return server.request(
        "PUT", "/hicache/storage-backend", hicache_storage_backend="dynamic", **body
    )


def test_a_server_that_started_without_the_backend_cannot_attach_it(serve, command, tmp_path):
    server = serve(
        "llama", "--hicache-storage-backend", "file", "--file-storage-path", str(tmp_path / "files")
    )
    assert server.request("DELETE", "/hicache/storage-backend")[0] == 200
    status, text = attach(server, command)
    assert status == 400 and "restart it with" in text
