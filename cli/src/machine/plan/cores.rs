//! Hands out the cores that nothing has yet.

use std::cmp::Reverse;

use crate::machine::topology::{Core, Group, Topology};

pub(super) struct FreeCores(Vec<Shelf>);

struct Shelf {
    free: Group,
    taken: usize,
}

impl FreeCores {
    pub(super) fn new(machine: &Topology, is_busy: impl Fn(&Core) -> bool) -> Self {
        let shelf = |group: &Group| {
            let cores = group.cores.iter().filter(|core| !is_busy(core)).cloned().collect();
            Shelf { free: Group { node: group.node, cores }, taken: 0 }
        };
        Self(machine.l3_groups.iter().map(shelf).collect())
    }

    pub(super) fn on(&self, nodes: &[u32]) -> usize {
        let near = self.0.iter().filter(|shelf| nodes.contains(&shelf.free.node));
        near.map(|shelf| shelf.free.cores.len()).sum()
    }

    /// A core on `node` if one is left. L3 groups take turns, since each has its own path to
    /// memory, and give their last core, so that CPU 0 and its interrupts come last.
    pub(super) fn take(&mut self, node: u32) -> Option<Core> {
        let stocked = self.0.iter_mut().filter(|shelf| !shelf.free.cores.is_empty());
        let shelf = stocked.max_by_key(|shelf| (shelf.free.node == node, Reverse(shelf.taken)))?;
        shelf.taken += 1;
        shelf.free.cores.pop()
    }
}
