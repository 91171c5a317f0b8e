//! A thread block of `kernel.cu` in Rust, with the same fences and no stronger ordering.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::control_block::*;
use super::kernel::{copy, fence, pause, statuses, word};
use super::slots::{SEGMENT_WORDS, TABLE_WORDS};
use crate::Code;

pub(super) const ARRIVALS: usize = 16;
const NEXT_COMMAND: usize = 17;
const EXITS: usize = 18;
const COUNTED_EXITS: usize = 19;
/// Only tests have this one: how many blocks have waited for an earlier run.
pub(super) const WAITING: usize = 20;

pub(super) fn block(launch: &Launch, blocks: u64) {
    let control = |index| word(launch.control, index);
    let arrival = control(ARRIVALS).fetch_add(1, Relaxed);
    let (run, is_first) = (arrival / blocks, arrival % blocks == 0);
    if control(ENDED).load(Relaxed) < run {
        control(WAITING).fetch_add(1, Relaxed);
        while control(ENDED).load(Relaxed) < run {
            pause();
        }
        is_first.then(|| control(OVERLAPPED).store(run + 1, Relaxed));
    }
    fence(SeqCst);
    is_first.then(|| control(STARTED).store(run + 1, Relaxed));

    let has_given_up = control(GAVE_UP).load(Relaxed) != 0;
    while !has_given_up
        && let number = control(NEXT_COMMAND).fetch_add(1, Relaxed)
        && let command = await_command(launch, number)
        && let segments @ 1.. = command % (1 << COMMAND_SLOT_SHIFT)
    {
        let table = (command >> COMMAND_SLOT_SHIFT) * TABLE_WORDS;
        for first in (table..).step_by(SEGMENT_WORDS).take(segments) {
            let field = |at| word(launch.tables, first + at).load(Relaxed) as usize;
            copy(field(0), field(1), field(2));
        }
        fence(SeqCst);
        control(DONE + (number % RING_ENTRIES) as usize).store(number + 1, Relaxed);
    }

    control(COUNTED_EXITS).fetch_add(launch.counted, Relaxed);
    fence(SeqCst);
    if control(EXITS).fetch_add(1, Relaxed) + 1 == (run + 1) * blocks {
        fence(SeqCst);
        let (gave_up, closed) = (control(GAVE_UP).load(Relaxed), control(CLOSED).load(Relaxed));
        if gave_up | closed != 0 {
            let code = if closed != 0 { closed as u32 } else { Code::Timeout as u32 };
            statuses(launch).iter().for_each(|status| status.store(code, Relaxed));
        }
        control(RELEASED).store(control(COUNTED_EXITS).load(Relaxed), Relaxed);
        fence(SeqCst);
        control(ENDED).store(run + 1, Relaxed);
    }
}

fn await_command(launch: &Launch, number: u64) -> usize {
    let read = |index| word(launch.control, index).load(Relaxed);
    loop {
        match read(COMMANDS + (number % RING_ENTRIES) as usize) {
            command if command >> COMMAND_NUMBER_SHIFT == number + 1 => {
                fence(SeqCst);
                return command as u16 as usize;
            }
            _ if read(CLOSED) | read(GAVE_UP) != 0 => return 0,
            _ => pause(),
        }
    }
}
