//! A plugin that panics fails its own calls and nothing else.

use tutti::{Code, MemoryKind, Request, Result, State};
use tutti_tests::scripted::{Hook, PATIENCE, Script, serve};

use crate::backends::pair;
use crate::support::{BYTES, Rig, code, codes, ended};

const INTERNAL: Option<Code> = Some(Code::Internal);

fn boom() -> Result<()> {
    panic!("boom")
}

/// The ways to run one read to its end.
const ROUTES: [fn(&Rig, Request<'_>) -> Result<()>; 3] = [
    |rig, read| ended(&rig.runtime.submit(&[read]).unwrap()).status(),
    |rig, read| rig.runtime.run(&[read]).unwrap().status(),
    |rig, read| {
        let (mut queue, mut done) = (rig.runtime.queue(&rig.script.scheme()).unwrap(), Vec::new());
        queue.push(read, 0).unwrap();
        queue.poll(None, &mut done).unwrap();
        done.remove(0).result
    },
];

#[test]
fn in_a_call_it_fails_that_call() {
    type Call = fn(&Rig) -> Result<()>;
    let calls: [(Hook, Call); 11] = [
        (Hook::Resolve, |rig| rig.runtime.open(rig.target.uri()).map(drop)),
        (Hook::Open, |rig| rig.runtime.open_batch(&[rig.target.uri(); 70]).remove(69).map(drop)),
        (Hook::Create, |rig| rig.runtime.create(&rig.script.uri("new"), 1).map(drop)),
        (Hook::Remove, |rig| rig.runtime.remove(rig.target.uri())),
        (Hook::Rename, |rig| rig.runtime.rename(rig.target.uri(), &rig.script.uri("new"))),
        (Hook::List, |rig| rig.runtime.list(&rig.script.uri("")).map(drop)),
        (Hook::Size, |rig| rig.target.size().map(drop)),
        (Hook::Resize, |rig| rig.target.resize(1)),
        (Hook::Discard, |rig| rig.target.discard(0, 1)),
        (Hook::Flush, |rig| rig.target.flush()),
        (Hook::Diagnostics, |rig| rig.runtime.statistics().map(drop)),
    ];
    for (hook, call) in calls {
        let rig = Rig::new();
        rig.script.on(hook, boom);
        let error = call(&rig).unwrap_err();
        assert_eq!(error.code(), Code::Internal, "{hook:?}");
        assert!(error.message().contains("the plugin panicked: boom"), "{hook:?}: {error}");
        rig.assert_recovers();
        call(&rig).unwrap();
    }
}

#[test]
fn in_a_drop_it_spares_the_rest_of_the_teardown() {
    let drops = [Hook::DropQueue, Hook::DropTarget, Hook::DropResolver, Hook::DropDataPath];
    let rig = Rig::new();
    drops.into_iter().chain([Hook::ForgetRegion]).for_each(|hook| rig.script.on(hook, boom));
    let (memory, freed) = rig.watched_memory();
    drop((memory, rig.runtime.open(rig.target.uri()).unwrap()));
    assert!(freed.try_recv().is_ok());
    rig.runtime.shutdown(PATIENCE).unwrap();
    assert_eq!(drops.map(|hook| rig.script.calls(hook)), [1, 2, 1, 1]);
    assert_eq!(rig.script.calls(Hook::Shutdown), 1);
}

#[test]
fn in_shutdown_it_is_reported() {
    let rig = Rig::new();
    rig.script.on(Hook::Shutdown, boom);
    assert_eq!(code(rig.runtime.shutdown(PATIENCE)), INTERNAL);
    assert_eq!(rig.runtime.state(), State::Stopped);
}

#[test]
fn in_submit_it_gives_back_memory_that_no_device_saw() {
    for route in ROUTES {
        let rig = Rig::new();
        rig.script.serve_with(|_| panic!("boom"));
        rig.script.on(Hook::DropQueue, boom);
        let (memory, freed) = rig.watched_memory();
        assert_eq!(code(route(&rig, Request::read(&rig.target, 0, &memory, ..))), INTERNAL);
        assert!(!memory.is_busy() && !rig.target.is_busy());
        drop(memory);
        assert!(freed.try_recv().is_ok());
        rig.assert_recovers();
    }
}

#[test]
fn in_submit_it_keeps_the_results_of_requests_that_had_ended() {
    let rig = Rig::new();
    rig.script
        .serve_with(|request| if request.offset() == 1 { panic!("boom") } else { serve(request) });
    let memory = rig.memory();
    let reads = [0, 1, 2].map(|at| Request::read(&rig.target, at as u64, &memory, at..=at));
    assert_eq!(codes(&ended(&rig.runtime.submit(&reads).unwrap())), [None, INTERNAL, INTERNAL]);
    assert_eq!(&memory.bytes().unwrap()[..3], b"0\0\0");
}

#[test]
fn memory_that_a_device_may_still_fill_is_never_reused() {
    for route in ROUTES {
        let rig = Rig::new();
        rig.script.serve_with(|mut request| {
            request.expose();
            panic!("boom")
        });
        let (mut memory, freed) = rig.watched_memory();
        assert_eq!(code(route(&rig, Request::read(&rig.target, 0, &memory, ..))), INTERNAL);
        assert_eq!(code(memory.bytes()), Some(Code::Busy));
        assert_eq!(code(memory.bytes_mut()), Some(Code::Busy));
        rig.assert_recovers();
        rig.runtime.shutdown(PATIENCE).unwrap();
        drop((memory, rig));
        assert!(freed.try_recv().is_err());
    }
}

#[test]
fn in_poll_it_leaves_a_request_on_another_thread_safe_to_finish() {
    for route in ROUTES {
        let rig = Rig::new();
        let script = rig.script;
        script.hold();
        script.on(Hook::Poll, boom);
        let (memory, freed) = rig.watched_memory();
        assert_eq!(code(route(&rig, Request::read(&rig.target, 0, &memory, ..))), INTERNAL);
        let late = script.take(1);
        rig.assert_recovers();
        rig.runtime.shutdown(PATIENCE).unwrap();
        drop((memory, rig));
        assert!(freed.try_recv().is_err());
        assert_eq!(script.calls(Hook::DropTarget), 0);
        late.into_iter().for_each(serve);
    }
}

#[test]
fn a_request_that_is_dropped_fails_alone() {
    let rig = Rig::new();
    rig.script
        .serve_with(|request| if request.offset() == 1 { drop(request) } else { serve(request) });
    let memory = rig.memory();
    let reads = [0, 1, 2].map(|at| Request::read(&rig.target, at as u64, &memory, at..=at));
    assert_eq!(codes(&ended(&rig.runtime.submit(&reads).unwrap())), [None, INTERNAL, None]);
    assert_eq!(&memory.bytes().unwrap()[..3], b"0\x002");
    assert_eq!(rig.script.calls(Hook::DropQueue), 0);
}

#[test]
fn the_other_backend_of_its_batch_keeps_its_results_memory_and_target() {
    let script = Script::new();
    let (runtime, targets) = pair(script);
    script.serve_with(|mut request| {
        request.expose();
        panic!("boom")
    });
    let memories = [(); 2].map(|()| runtime.allocate(BYTES.len(), MemoryKind::Host).unwrap());
    let reads = [0, 1].map(|n| Request::read(&targets[n], 0, &memories[n], ..));
    assert_eq!(codes(&ended(&runtime.submit(&reads).unwrap())), [INTERNAL, None]);
    assert!(memories[0].is_busy());
    assert_eq!(&*memories[1].bytes().unwrap(), BYTES);
    targets[1].resize(1).unwrap();
}
