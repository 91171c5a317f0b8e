//! The Grafana dashboard and the Kubernetes example agree with the code and the manual.

use std::collections::BTreeSet;

use serde_json::Value;

const VLLM_PREFIX: &str = "vllm:kv_offload_tutti_";
const STORE_PREFIX: &str = "tutti_store_";

/// Each series in the tables of `_metrics.py`, and whether every replica reports the same for it.
fn vllm_series() -> BTreeSet<(String, bool)> {
    let source = include_str!("../../../python/tutti_storage/vllm/_metrics.py");
    assert!(source.contains(&format!("_PREFIX = \"{VLLM_PREFIX}\"")));
    let tables = [
        ("_STORE_COUNTERS", "_total", true),
        ("_COUNTERS", "_total", false),
        ("_GAUGES", "", true),
        ("_HISTOGRAMS", "_bucket", false),
    ];
    let mut series = BTreeSet::new();
    for (table, suffix, is_shared) in tables {
        let rest = source.split_once(&format!("\n{table} = {{\n")).unwrap().1;
        let lines = rest.lines().take_while(|&line| line != "}");
        let names = lines.filter_map(|line| Some(line.strip_prefix("    \"")?.split_once('"')?.0));
        series.extend(names.map(|name| (format!("{VLLM_PREFIX}{name}{suffix}"), is_shared)));
    }
    series
}

/// Each series that a real store exports.
fn store_series() -> BTreeSet<(String, bool)> {
    let text = crate::store::prometheus_text();
    text.lines().filter_map(|line| Some((line.split_once('{')?.0.into(), true))).collect()
}

#[test]
fn the_dashboard_queries_metrics_that_exist_and_counts_each_store_once() {
    let dashboard = include_str!("../../../examples/grafana/tutti.json");
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    let (series, mut queried) = (&vllm_series() | &store_series(), BTreeSet::new());
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten() {
        let query = target["expr"].as_str().unwrap();
        for (end, _) in query.match_indices('{') {
            let (before, name) = query[..end].rsplit_once('(').unwrap();
            let found = series.iter().find(|(known, _)| known == name);
            let (_, is_shared) = found.unwrap_or_else(|| panic!("there is no metric {name}"));
            let counts_once = ["max by (node, store) ", "min by (node, store, drive) "]
                .iter()
                .any(|outer| before.trim_end_matches("(rate").ends_with(outer));
            assert_eq!(counts_once, *is_shared, "{query}");
            queried.insert(name);
        }
    }
    for prefix in [VLLM_PREFIX, STORE_PREFIX] {
        assert!(queried.contains(&*format!("{prefix}failed_drives")));
    }
}

#[test]
fn the_deployment_has_the_connector_config_of_the_manual() {
    let config_in = |text: &str| {
        let rest = text.split_once("--kv-transfer-config").unwrap().1;
        let mut values = serde_json::Deserializer::from_str(&rest[rest.find('{').unwrap()..])
            .into_iter::<Value>();
        values.next().unwrap().unwrap()
    };
    let deployment = include_str!("../../../examples/kubernetes/vllm.yaml");
    let config = config_in(deployment);
    assert_eq!(config, config_in(include_str!("../../../docs/serve/vllm.md")));
    let path = config["kv_connector_extra_config"]["path"].as_str().unwrap();
    assert!(deployment.contains(&format!("{{name: cache, mountPath: {path}}}")));
}
