//! One run's orders, on their way through the board's ring.

use std::collections::VecDeque;

use super::board::{Board, RING};

/// An order for a chunk: its key, its slot's number and how many segments that has.
type Order = (usize, usize, usize);

#[derive(Default)]
pub(super) struct Orders {
    /// For room in the ring.
    waiting: VecDeque<Order>,
    /// The number and the chunk of each that is published and not seen to be done, oldest first.
    out: Vec<(u64, usize)>,
    stops_due: u32,
}

impl Orders {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.out.is_empty()
    }

    pub(super) fn add(&mut self, board: &Board, order: Order) {
        self.waiting.push_back(order);
        self.publish(board);
    }

    /// Lets the kernel end once it has carried out what is published. Returns the other chunks.
    pub(super) fn stop(&mut self, board: &Board) -> Vec<usize> {
        let unpublished = self.waiting.drain(..).map(|order| order.0).collect();
        self.stops_due = board.blocks;
        self.publish(board);
        unpublished
    }

    /// A chunk whose order has been carried out.
    pub(super) fn take_done(&mut self, board: &Board) -> Option<usize> {
        // Blocks take orders in turn, and each has one at a time.
        let mut taken = self.out.iter().take(board.blocks as usize + 1);
        let (_, chunk) = self.out.remove(taken.position(|&(order, _)| board.is_done(order))?);
        self.publish(board);
        Some(chunk)
    }

    /// For when the kernel has gone. Returns the chunks that had an order.
    pub(super) fn abandon(&mut self) -> Vec<usize> {
        let Self { waiting, out, .. } = std::mem::take(self);
        waiting.into_iter().map(|order| order.0).chain(out.into_iter().map(|out| out.1)).collect()
    }

    fn publish(&mut self, board: &Board) {
        while self.out.first().is_none_or(|&(oldest, _)| board.next_order() - oldest < RING) {
            if let Some((chunk, slot, segments)) = self.waiting.pop_front() {
                self.out.push((board.next_order(), chunk));
                board.publish(slot, segments);
            } else if self.stops_due > 0 {
                self.stops_due -= 1;
                board.publish(0, 0);
            } else {
                return;
            }
        }
    }
}
