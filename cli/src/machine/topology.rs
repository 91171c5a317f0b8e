//! A machine's cores, grouped by the L3 cache that they share.

use std::collections::BTreeMap;

use serde::Serialize;
use tutti::{Code, CpuList, Result};

use super::tree::{Tree, numbered, value};

/// A core's hardware threads.
pub(super) type Core = CpuList;

/// The cores of one NUMA node that share an L3 cache, ascending. Never empty.
#[derive(Clone, Serialize)]
pub(super) struct Group {
    pub(super) node: u32,
    pub(super) cores: Vec<Core>,
}

#[derive(Serialize)]
pub(super) struct Topology {
    /// By node, then by first CPU. Never empty.
    pub(super) l3_groups: Vec<Group>,
}

impl Topology {
    /// The online CPUs that this process may run on.
    pub(super) fn read(tree: &Tree) -> Result<Self> {
        let base = tree.path("sys/devices/system/cpu");
        let online: CpuList = value(base.join("online")).unwrap_or_default();
        let allowed = tree.field("proc/self/status", "Cpus_allowed_list:");
        let allowed: Option<CpuList> = allowed.and_then(|words| words.concat().parse().ok());
        let nodes = tree.nodes().into_iter();
        let nodes: Vec<(u32, CpuList)> =
            nodes.filter_map(|(node, path)| Some((node, value(path.join("cpulist"))?))).collect();

        let mut groups = BTreeMap::<_, BTreeMap<Core, Vec<u32>>>::new();
        for cpu in online.iter().filter(|&cpu| allowed.as_ref().is_none_or(|a| a.contains(cpu))) {
            let path = base.join(format!("cpu{cpu}"));
            let mut caches = numbered(&path.join("cache"), "index", "").into_iter();
            let l3 = caches.find(|(_, cache)| value(cache.join("level")) == Some(3));
            // Many virtual and Arm machines show no L3. The package is then the nearest thing.
            let sharers: Option<CpuList> = l3
                .and_then(|(_, cache)| value(cache.join("shared_cpu_list")))
                .or_else(|| value(path.join("topology/core_siblings_list")));
            let core = value(path.join("topology/thread_siblings_list"));
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map_or(0, |node| node.0);
            let cores = groups.entry((node, sharers)).or_default();
            cores.entry(core.unwrap_or_else(|| [cpu].into_iter().collect())).or_default().push(cpu);
        }
        if groups.is_empty() {
            return Err(Code::NotFound.error(format!(
                "{} lists no CPU that this process may use; mount sysfs, or fix --root",
                base.join("online").display()
            )));
        }
        let groups = groups.into_iter().map(|((node, _), cores)| Group {
            node,
            cores: cores.into_values().map(Core::from_iter).collect(),
        });
        Ok(Self { l3_groups: groups.collect() })
    }

    /// A machine of one node, numbered as Linux usually does: every core's first thread, then
    /// every core's second. No count may be 0.
    pub(super) fn uniform(cores: u32, threads_per_core: u32, cores_per_l3: u32) -> Self {
        let core = |first| (0..threads_per_core).map(|thread| first + thread * cores).collect();
        let cores: Vec<Core> = (0..cores).map(core).collect();
        let groups = cores.chunks(cores_per_l3 as usize);
        Self { l3_groups: groups.map(|cores| Group { node: 0, cores: cores.into() }).collect() }
    }

    pub(super) fn cores(&self) -> impl Iterator<Item = &Core> {
        self.l3_groups.iter().flat_map(|group| &group.cores)
    }

    /// The nodes that have cores, ascending.
    pub(super) fn nodes(&self) -> Vec<u32> {
        let mut nodes: Vec<_> = self.l3_groups.iter().map(|group| group.node).collect();
        nodes.dedup();
        nodes
    }

    pub(super) fn summary(&self) -> String {
        let counts = [
            count(self.cores().count(), "core"),
            count(self.cores().flat_map(Core::iter).count(), "thread"),
            count(self.l3_groups.len(), "L3 group"),
            count(self.nodes().len(), "NUMA node"),
        ];
        counts.join(", ")
    }
}

/// `1 core`, or `2 cores`.
pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
