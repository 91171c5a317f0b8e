//! One run's copy commands, on their way through the ring in its control block.

use std::collections::VecDeque;

use super::control_block::{ControlBlock, RING_ENTRIES};

/// A command to copy a chunk: its key, its slot's number and its number of segments.
type Command = (usize, usize, usize);

#[derive(Default)]
pub(super) struct CommandQueue {
    /// Commands that wait for room in the ring.
    waiting: VecDeque<Command>,
    /// The number and chunk of each command in the ring that is not known to be done, oldest first.
    published: Vec<(u64, usize)>,
    stops_due: u32,
}

impl CommandQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.published.is_empty()
    }

    pub(super) fn add(&mut self, control: &ControlBlock, command: Command) {
        self.waiting.push_back(command);
        self.publish(control);
    }

    /// Lets the kernel exit after the published commands. Returns the chunks of the waiting ones.
    pub(super) fn stop(&mut self, control: &ControlBlock) -> Vec<usize> {
        let unpublished = self.waiting.drain(..).map(|command| command.0).collect();
        self.stops_due = control.thread_blocks;
        self.publish(control);
        unpublished
    }

    /// Removes a command that the kernel has carried out, and returns its chunk.
    pub(super) fn take_done(&mut self, control: &ControlBlock) -> Option<usize> {
        // Thread blocks take commands in order and one at a time, so only the oldest can be done.
        let mut taken = self.published.iter().take(control.thread_blocks as usize + 1);
        let (_, chunk) =
            self.published.remove(taken.position(|&(command, _)| control.is_done(command))?);
        self.publish(control);
        Some(chunk)
    }

    /// Forgets every command, for when the kernel has exited. Returns their chunks.
    pub(super) fn abandon(&mut self) -> Vec<usize> {
        let Self { waiting, published, .. } = std::mem::take(self);
        waiting.iter().map(|it| it.0).chain(published.iter().map(|it| it.1)).collect()
    }

    fn publish(&mut self, control: &ControlBlock) {
        let has_room = |&(oldest, _): &(u64, usize)| control.next_command() - oldest < RING_ENTRIES;
        while self.published.first().is_none_or(has_room) {
            if let Some((chunk, slot, segments)) = self.waiting.pop_front() {
                self.published.push((control.next_command(), chunk));
                control.publish(slot, segments);
            } else if self.stops_due > 0 {
                self.stops_due -= 1;
                control.publish(0, 0);
            } else {
                return;
            }
        }
    }
}
