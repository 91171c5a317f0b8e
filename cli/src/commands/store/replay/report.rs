//! Turns a replay's counts into a table, charts and JSON.

use serde_json::{Value, json};
use tutti::ByteSize;

use super::Counts;
use super::capacity::Capacity;
use super::trace::Trace;
use crate::report::{Chart, Report};

/// The JSON key and the label of each cache in [`Row::counts`].
const CACHES: [(&str, &str); 3] =
    [("gated", "store with gate"), ("ungated", "store without gate"), ("lru", "exact LRU")];

/// The results at one capacity.
pub(super) struct Row {
    pub(super) capacity: Capacity,
    /// The capacity divided by the size of a block.
    pub(super) blocks: u64,
    /// The blocks that the full store held, or `None` if it never filled.
    pub(super) held_blocks: Option<u64>,
    pub(super) counts: [Counts; 3],
}

pub(super) fn build(trace: &Trace, block_size: Option<ByteSize>, rows: &[Row]) -> Report {
    let hit_ratio = |hits: u64| hits as f64 / trace.blocks as f64;
    let unlimited = hit_ratio(trace.unlimited_hits);
    let headings = ["Capacity", "Blocks held", "Cache", "Hits", "Writes"];
    let mut results = vec![headings.map(String::from).to_vec()];
    let (mut hit_bars, mut write_bars, mut capacities) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows {
        let bytes = block_size.map(|block| match row.capacity {
            Capacity::Percent(_) => block.0.saturating_mul(row.blocks),
            Capacity::Size(size) => size.0,
        });
        let capacity = match (row.capacity, bytes) {
            (Capacity::Percent(_), Some(bytes)) => {
                format!("{} ({})", row.capacity, ByteSize(bytes))
            }
            _ => row.capacity.to_string(),
        };
        let held = row.held_blocks.map_or("never full".into(), |blocks| blocks.to_string());
        let mut entry = json!({
            "capacity": row.capacity.to_string(),
            "capacity_bytes": bytes,
            "capacity_blocks": row.blocks,
            "held_blocks": row.held_blocks,
        });
        let mut leading_cells = [capacity, held];
        for ((key, label), counts) in CACHES.into_iter().zip(&row.counts) {
            let (hits, writes) =
                (hit_ratio(counts.hits), counts.written as f64 / counts.offered as f64);
            let cells = [label.into(), format!("{:.1}%", 100.0 * hits), format!("{writes:.2}")];
            results.push(std::mem::take(&mut leading_cells).into_iter().chain(cells).collect());
            let bar = format!("{}, {label}", row.capacity);
            hit_bars.push((bar.clone(), 100.0 * hits));
            write_bars.push((bar, writes));
            entry[key] = json!({
                "hit_ratio": hits,
                "writes_per_offered_block": writes,
                "hit_blocks": counts.hits,
                "offered_blocks": counts.offered,
                "written_blocks": counts.written,
            });
        }
        capacities.push(entry);
    }
    hit_bars.push(("No limit".into(), 100.0 * unlimited));
    Report {
        command: "store replay".into(),
        setup: vec![
            vec!["Requests".into(), trace.requests.len().to_string()],
            vec!["Blocks".into(), format!("{}, of which {} are unique", trace.blocks, trace.unique_blocks)],
            vec!["Hits with no limit".into(), format!("{:.1}%", 100.0 * unlimited)],
        ],
        results,
        number_columns: vec![1, 3, 4],
        footnote: "Hits are the blocks found in a prefix. Writes are blocks written for each block offered.".into(),
        charts: vec![
            Chart { title: "Prefix hits, in % of all blocks".into(), bars: hit_bars },
            Chart { title: "Blocks written for each block offered".into(), bars: write_bars },
        ],
        json: json!({
            "requests": trace.requests.len(),
            "blocks": trace.blocks,
            "unique_blocks": trace.unique_blocks,
            "unlimited_hit_ratio": unlimited,
            "capacities": Value::Array(capacities),
        }),
    }
}
