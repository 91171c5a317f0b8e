//! A machine's cores, grouped by the L3 cache that they share.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use tutti::{Code, CpuList, Result};
use tutti_os::sysfs;

use crate::output::plural;
use crate::sysroot::{SysRoot, numbered_entries};

/// A core's hardware threads.
pub type Core = CpuList;

/// The cores of one NUMA node that share an L3 cache, ascending. Never empty.
#[derive(Clone, Serialize)]
pub struct L3Group {
    /// Their NUMA node.
    pub node: u32,
    /// The cores.
    pub cores: Vec<Core>,
}

/// The cores that a process may use.
#[derive(Serialize)]
pub struct Topology {
    /// Sorted by node and then by first CPU. Never empty.
    pub l3_groups: Vec<L3Group>,
}

impl Topology {
    /// Reads the layout of the online CPUs that this process may run on.
    pub fn read(root: &SysRoot) -> Result<Self> {
        let base = root.path("sys/devices/system/cpu");
        let read_cpus = |directory: &Path, name| sysfs::read::<CpuList>(directory, name).ok();
        let online = read_cpus(&base, "online").unwrap_or_default();
        let allowed = root.field("proc/self/status", "Cpus_allowed_list:");
        let allowed: Option<CpuList> = allowed.and_then(|list| list.parse().ok());
        let nodes = root.nodes().into_iter();
        let nodes: Vec<(u32, CpuList)> =
            nodes.filter_map(|(node, path)| Some((node, read_cpus(&path, "cpulist")?))).collect();

        let mut groups = BTreeMap::<_, BTreeMap<Core, Vec<u32>>>::new();
        for cpu in online.iter().filter(|&cpu| allowed.as_ref().is_none_or(|a| a.contains(cpu))) {
            let path = base.join(format!("cpu{cpu}"));
            let mut caches = numbered_entries(&path.join("cache"), "index", "").into_iter();
            let l3 = caches.find(|(_, cache)| sysfs::read(cache, "level") == Ok(3));
            // Many virtual and Arm machines report no L3 cache. Group their cores by package.
            let l3_cpus = l3.and_then(|(_, cache)| read_cpus(&cache, "shared_cpu_list"));
            let l3_cpus = l3_cpus.or_else(|| read_cpus(&path, "topology/core_siblings_list"));
            let core = read_cpus(&path, "topology/thread_siblings_list");
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map_or(0, |node| node.0);
            let cores = groups.entry((node, l3_cpus)).or_default();
            cores.entry(core.unwrap_or_else(|| [cpu].into_iter().collect())).or_default().push(cpu);
        }
        if groups.is_empty() {
            return Err(Code::NotFound.error(format!(
                "{} lists no CPU that this process may use; mount sysfs, or fix --root",
                base.join("online").display()
            )));
        }
        let groups = groups.into_iter().map(|((node, _), cores)| L3Group {
            node,
            cores: cores.into_values().map(Core::from_iter).collect(),
        });
        Ok(Self { l3_groups: groups.collect() })
    }

    /// Describes a machine with one node. As is usual on Linux, the first threads of all cores are
    /// numbered before the second threads. No count may be 0.
    pub fn uniform(cores: u32, threads_per_core: u32, cores_per_l3: u32) -> Self {
        let core = |first| (0..threads_per_core).map(|thread| first + thread * cores).collect();
        let cores: Vec<Core> = (0..cores).map(core).collect();
        let groups = cores.chunks(cores_per_l3 as usize);
        Self { l3_groups: groups.map(|cores| L3Group { node: 0, cores: cores.into() }).collect() }
    }

    /// Every core.
    pub fn cores(&self) -> impl Iterator<Item = &Core> {
        self.l3_groups.iter().flat_map(|group| &group.cores)
    }

    /// The nodes that have cores, ascending.
    pub fn nodes(&self) -> Vec<u32> {
        let mut nodes: Vec<_> = self.l3_groups.iter().map(|group| group.node).collect();
        nodes.dedup();
        nodes
    }

    /// One line that counts its cores, threads, L3 groups and nodes.
    pub fn summary(&self) -> String {
        let counts = [
            plural(self.cores().count(), "core"),
            plural(self.cores().flat_map(Core::iter).count(), "thread"),
            plural(self.l3_groups.len(), "L3 group"),
            plural(self.nodes().len(), "NUMA node"),
        ];
        counts.join(", ")
    }
}
