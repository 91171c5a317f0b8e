//! I/O threads run where `placement` says, and no other thread is moved.

use std::collections::HashSet;
use std::sync::mpsc;

use rustix::thread::{CpuSet, sched_getaffinity};
use tutti::{Code, CpuList, MemoryKind, Request, Spec, StorageRuntime};
use tutti_tests::scripted::{Hook, Script, TIMEOUT, serve};

use crate::support::{BYTES, blocking_action, finish};

fn own_cpus() -> CpuList {
    let set = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u32).collect()
}

/// The CPUs of the first `count` threads of the last of `scripts`, in the order that they started.
fn threads_of(scripts: &[&Script], spec: Spec, count: usize) -> Vec<CpuList> {
    let script = scripts[scripts.len() - 1];
    let ((sender, seen), (unblock, blocked)) = (mpsc::channel(), blocking_action());
    script.put("object", BYTES);
    script.limit(|limits| limits.queues = count as u32);
    script.serve_with(move |request| {
        sender.send((std::thread::current().id(), own_cpus())).unwrap();
        blocked().unwrap();
        serve(request);
    });
    let runtime = StorageRuntime::new(&scripts.iter().fold(spec, |spec, one| one.add_to(spec)));
    let runtime = runtime.unwrap();
    let target = runtime.open(&script.uri("object")).unwrap();
    let memory = runtime.allocate(1, MemoryKind::Host).unwrap();
    // Each batch blocks its thread, so the next needs another.
    let occupy = |_| {
        let batch = runtime.submit(&[Request::write(&target, 0, &memory, ..)]).unwrap();
        (batch, seen.recv_timeout(TIMEOUT).unwrap())
    };
    let (batches, (ids, cpus)): (Vec<_>, (HashSet<_>, Vec<_>)) = (0..count).map(occupy).unzip();
    drop(unblock);
    batches.iter().for_each(|batch| finish(batch).status().unwrap());
    assert_eq!(ids.len(), count);
    cpus
}

#[test]
fn threads_take_the_entries_round_robin() {
    let all = own_cpus();
    let [first, last] = [all.iter().min(), all.iter().max()].map(CpuList::from_iter);
    let entries = [last.clone(), all.clone(), first.clone()];
    let spec = || Spec::new().io_threads(entries.clone());
    let found = threads_of(&[Script::new()], spec(), 4);
    assert_eq!(found, [&last, &all, &first, &last].map(Clone::clone));
    let found = threads_of(&[Script::new(), Script::new()], spec(), 2);
    assert_eq!(found, entries[1..]);
    assert_eq!(own_cpus(), all);
    assert_eq!(threads_of(&[Script::new()], Spec::new(), 2), [all.clone(), all]);
}

#[test]
fn a_cpu_that_is_not_there_validates_and_starts_nothing() {
    let script = Script::new();
    let spec = script.add_to(Spec::new().io_threads([own_cpus(), CpuList::from_iter([8191])]));
    spec.validate().unwrap();
    let error = StorageRuntime::new(&spec).unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().starts_with("placement.io_threads[1]: CPU 8191 is absent"), "{error}");
    assert_eq!(script.calls(Hook::Build), 0);
}
