"""Settings and set-ups that the connector refuses at the start, and TuttiTier's old stores."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import tutti_storage as tutti
from engines import ARGUMENTS, FAMILIES, connector, together, write_model
from helpers import on_backends, run_command
from tutti_storage.vllm import _settings, _support
from vllm import EngineArgs
from vllm.config import KVTransferConfig, PoolerConfig


def read(**settings):
    return _settings.read(KVTransferConfig(**connector(settings.pop("path", "kv"), **settings)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Capacity": 1}, "`Capacity` is not a setting; write `capacity`"),
        ({"capacity": None}, "`capacity` is missing"),
        ({"capacity": "lots"}, "`capacity`"),
        ({"capacity": True}, "`capacity`"),
        ({"load": "sync"}, "write one of async, layerwise"),
        ({"namespace": 7}, "write text"),
        ({"ttl": 0}, "TuttiConnector's `ttl` is 0, .* leave it out"),
        ({"remote_ttl": 60}, "`remote_ttl` has no bucket"),
        ({"admission_gate": "false"}, "`admission_gate` is 'false'; write true or false"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises((tutti.Error, TypeError), match=message):
        read(**settings)


def test_case_and_spacing_do_not_matter():
    assert read(load=" LayerWise", capacity="1 gib") == read(load="layerwise", capacity=1 << 30)


def test_a_list_has_one_label_in_any_order_and_its_first_drive_may_be_missing():
    lists = [["/missing/a", "/missing/b"], ["/missing/b", "/missing/a"]]
    assert {read(path=one, capacity=None).label for one in lists} == {"/missing/a:vllm"}


def test_the_gate_is_on_and_blocks_never_expire_unless_set():
    default, changed = read(), read(admission_gate=False, ttl=" 2 H")
    assert (default.has_admission_gate, default.ttl_seconds) == (True, None)
    assert (changed.has_admission_gate, changed.ttl_seconds) == (False, 7200)


def test_a_missing_directory_is_not_made(start, tmp_path):
    with pytest.raises(tutti.Error, match="mount the drive"):
        start(kv_transfer_config=connector(tmp_path / "gone"))
    assert not (tmp_path / "gone").exists()


def test_a_path_that_is_another_file_is_named(start, model):
    with pytest.raises(tutti.InvalidArgumentError, match="`path`, .*config.json: "):
        start(kv_transfer_config=connector(model / "config.json"))


def test_pooling_over_every_token_is_refused(start):
    with pytest.raises(tutti.UnsupportedError, match="pooling"):
        start(runner="pooling", convert="embed", pooler_config=PoolerConfig(pooling_type="MEAN"))


def test_fault_tolerance_is_refused(model):
    config = EngineArgs(str(model), **ARGUMENTS).create_engine_config()
    config.parallel_config.enable_fault_tolerance = True
    with pytest.raises(tutti.UnsupportedError, match="--enable-fault-tolerance"):
        _support.check(config, SimpleNamespace(kv_cache_groups=["full attention"]), read())


def test_the_connector_does_not_start_without_its_plugin(start, monkeypatch):
    start()
    monkeypatch.setattr("tutti_storage._vllm_plugin.refusal", "the plugin is not loaded")
    with pytest.raises(tutti.UnsupportedError, match="the plugin is not loaded"):
        start()


def test_the_plugin_leaves_another_version_of_vllm_alone(run):
    done = run("""
        import types
        from tutti_storage import _vllm_plugin
        print(_vllm_plugin.refusal)
        sys.modules["vllm"] = types.SimpleNamespace(__version__="0.351.0")
        _vllm_plugin.register()
        print(_vllm_plugin.refusal)
    """)
    assert "if VLLM_PLUGINS is set" in done.stdout and "this is 0.351.0" in done.stdout


@pytest.mark.parametrize("fault", ["sliding windows", "policy `recompute`", "another connector"])
def test_layerwise_loads_refuse_what_could_emit_a_wrong_token(start, kv, tmp_path, fault):
    config = connector(kv, load="layerwise")
    family = FAMILIES["window-and-full"] if "window" in fault else {}
    if "policy" in fault:
        config["kv_load_failure_policy"] = "recompute"
    if "connector" in fault:
        config = together(config, connector(kv, name="second"))
    with pytest.raises(tutti.UnsupportedError, match=fault):
        start(write_model(tmp_path / "family", **family), kv_transfer_config=config)


def test_the_former_tiers_stores_are_reported_and_removed(start, kv, caplog, monkeypatch):
    for name in ("vllm-dp0", "vllm-dp1", "vllm-dp1x", "other-dp0"):
        with tutti.Store(kv, "16MiB", name=name) as store:
            store.put(["key"], [b"value"])
    from tutti_storage.vllm._log import logger

    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    start()
    assert "file://vllm-dp0, file://vllm-dp1 are left" in caplog.text
    assert f"python -m tutti_storage.vllm remove-old-stores {kv} --name vllm" in caplog.text
    subprocess.run(
        [sys.executable, "-m", "tutti_storage.vllm", "remove-old-stores", kv], check=True
    )
    left = {path.name.partition(".")[0] for path in kv.iterdir()}
    assert left - {""} == {"vllm", "vllm-dp1x", "other-dp0"}


@on_backends("striped")
def test_the_former_tiers_stores_are_found_at_a_list_without_a_trace(
    start, location, tmp_path, caplog, monkeypatch
):
    from tutti_storage.vllm._log import logger

    paths = [tmp_path / name for name in ("d0", "d1", "d2", "new")]
    paths[-1].mkdir()
    with tutti.Store(location, "16MiB", name="vllm-dp0") as store:
        store.put(["key"], [b"value"])
        remove = [sys.executable, "-m", "tutti_storage.vllm", "remove-old-stores", *paths]
        assert "is open in process" in run_command(remove, tmp_path).stderr
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    start(kv_transfer_config=connector(paths))
    assert "striped://vllm-dp0 are left" in caplog.text
    assert run_command(remove, tmp_path).stdout == "removed striped://vllm-dp0\n"
    assert not any(tmp_path.rglob("vllm-dp0*")) and not (paths[-1] / "striped").exists()


def test_the_former_tier_names_its_successor():
    with pytest.raises(ImportError, match="use TuttiConnector"):
        from tutti_storage.vllm import TuttiTier  # noqa: F401
