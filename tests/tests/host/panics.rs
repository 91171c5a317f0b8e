//! A plugin that panics fails its own calls and nothing else.

use tutti::{Code, MemoryKind, Request, Result, State};
use tutti_tests::scripted::{Hook, Script, TIMEOUT, serve};

use crate::backends::pair;
use crate::support::{BYTES, Fixture, code, codes, finish};

const INTERNAL: Option<Code> = Some(Code::Internal);

fn boom() -> Result<()> {
    panic!("boom")
}

/// Fails as a plugin would that had given the request's memory to a device.
fn expose_and_panic(mut request: tutti_tests::scripted::Request) {
    request.expose();
    panic!("boom")
}

/// The ways to run one read to its end.
const READ_METHODS: [fn(&Fixture, Request<'_>) -> Result<()>; 3] = [
    |fixture, read| finish(&fixture.runtime.submit(&[read]).unwrap()).status(),
    |fixture, read| fixture.runtime.run(&[read]).unwrap().status(),
    |fixture, read| {
        let (mut queue, mut done) = (fixture.queue().unwrap(), Vec::new());
        queue.push(read, 0).unwrap();
        queue.poll(None, &mut done).unwrap();
        done.remove(0).result
    },
];

#[test]
fn a_panic_in_a_call_fails_that_call() {
    type Call = fn(&Fixture) -> Result<()>;
    let calls: [(Hook, Call); 12] = [
        (Hook::Resolve, |fixture| fixture.runtime.open(fixture.target.uri()).map(drop)),
        (Hook::Open, |fixture| {
            fixture.runtime.open_batch(&[fixture.target.uri(); 70]).remove(69).map(drop)
        }),
        (Hook::Create, |fixture| fixture.runtime.create(&fixture.script.uri("new"), 1).map(drop)),
        (Hook::Remove, |fixture| fixture.runtime.remove(fixture.target.uri())),
        (Hook::Remove, |fixture| fixture.runtime.remove_unsynced(fixture.target.uri())),
        (Hook::Rename, |fixture| {
            fixture.runtime.rename(fixture.target.uri(), &fixture.script.uri("new"))
        }),
        (Hook::List, |fixture| fixture.runtime.list(&fixture.script.uri("")).map(drop)),
        (Hook::Size, |fixture| fixture.target.size().map(drop)),
        (Hook::Resize, |fixture| fixture.target.resize(1)),
        (Hook::Discard, |fixture| fixture.target.discard(0, 1)),
        (Hook::Flush, |fixture| fixture.target.flush()),
        (Hook::Diagnostics, |fixture| fixture.runtime.statistics().map(drop)),
    ];
    for (hook, call) in calls {
        let fixture = Fixture::new();
        fixture.script.on(hook, boom);
        let error = call(&fixture).unwrap_err();
        assert_eq!(error.code(), Code::Internal, "{hook:?}");
        assert!(error.message().contains("the plugin panicked: boom"), "{hook:?}: {error}");
        fixture.assert_recovers();
        call(&fixture).unwrap();
    }
}

#[test]
fn a_panic_in_a_drop_does_not_stop_the_teardown() {
    let drops = [Hook::DropQueue, Hook::DropTarget, Hook::DropResolver, Hook::DropDataPath];
    let fixture = Fixture::new();
    drops.into_iter().chain([Hook::ForgetRegion]).for_each(|hook| fixture.script.on(hook, boom));
    let (memory, freed) = fixture.watched_memory();
    drop((memory, fixture.runtime.open(fixture.target.uri()).unwrap()));
    assert!(freed.try_recv().is_ok());
    fixture.runtime.shutdown(TIMEOUT).unwrap();
    assert_eq!(drops.map(|hook| fixture.script.calls(hook)), [1, 2, 1, 1]);
    assert_eq!(fixture.script.calls(Hook::Shutdown), 1);
}

#[test]
fn a_panic_in_shutdown_is_reported() {
    let fixture = Fixture::new();
    fixture.script.on(Hook::Shutdown, boom);
    assert_eq!(code(fixture.runtime.shutdown(TIMEOUT)), INTERNAL);
    assert_eq!(fixture.runtime.state(), State::Stopped);
}

#[test]
fn a_panic_in_submit_gives_back_memory_that_no_device_saw() {
    for method in READ_METHODS {
        let fixture = Fixture::new();
        fixture.script.serve_with(|_| panic!("boom"));
        fixture.script.on(Hook::DropQueue, boom);
        let (memory, freed) = fixture.watched_memory();
        assert_eq!(code(method(&fixture, fixture.request(&memory))), INTERNAL);
        assert!(!memory.is_busy() && !fixture.target.is_busy());
        drop(memory);
        assert!(freed.try_recv().is_ok());
        fixture.assert_recovers();
    }
}

#[test]
fn a_panic_in_submit_keeps_the_results_of_requests_that_had_ended() {
    let fixture = Fixture::new();
    fixture
        .script
        .serve_with(|request| if request.offset() == 1 { panic!("boom") } else { serve(request) });
    let memory = fixture.memory();
    let reads = [0, 1, 2].map(|at| fixture.byte(&memory, at));
    let outcome = finish(&fixture.runtime.submit(&reads).unwrap());
    assert_eq!(codes(&outcome), [None, INTERNAL, INTERNAL]);
    assert_eq!(&memory.bytes().unwrap()[..3], b"0\0\0");
}

#[test]
fn memory_that_a_device_may_still_fill_is_never_reused() {
    for method in READ_METHODS {
        let fixture = Fixture::new();
        fixture.script.serve_with(expose_and_panic);
        let (mut memory, freed) = fixture.watched_memory();
        assert_eq!(code(method(&fixture, fixture.request(&memory))), INTERNAL);
        assert_eq!(code(memory.bytes()), Some(Code::Busy));
        assert_eq!(code(memory.bytes_mut()), Some(Code::Busy));
        fixture.assert_recovers();
        fixture.runtime.shutdown(TIMEOUT).unwrap();
        drop((memory, fixture));
        assert!(freed.try_recv().is_err());
    }
}

#[test]
fn a_panic_in_poll_leaves_a_request_on_another_thread_safe_to_finish() {
    for method in READ_METHODS {
        let fixture = Fixture::new();
        let script = fixture.script;
        script.hold();
        script.on(Hook::Poll, boom);
        let (memory, freed) = fixture.watched_memory();
        assert_eq!(code(method(&fixture, fixture.request(&memory))), INTERNAL);
        let late = script.take(1);
        fixture.assert_recovers();
        fixture.runtime.shutdown(TIMEOUT).unwrap();
        drop((memory, fixture));
        assert!(freed.try_recv().is_err());
        assert_eq!(script.calls(Hook::DropTarget), 0);
        late.into_iter().for_each(serve);
    }
}

#[test]
fn a_request_that_is_dropped_fails_alone() {
    let fixture = Fixture::new();
    fixture
        .script
        .serve_with(|request| if request.offset() == 1 { drop(request) } else { serve(request) });
    let memory = fixture.memory();
    let reads = [0, 1, 2].map(|at| fixture.byte(&memory, at));
    assert_eq!(codes(&finish(&fixture.runtime.submit(&reads).unwrap())), [None, INTERNAL, None]);
    assert_eq!(&memory.bytes().unwrap()[..3], b"0\x002");
    assert_eq!(fixture.script.calls(Hook::DropQueue), 0);
}

#[test]
fn the_other_backend_of_its_batch_keeps_its_results_memory_and_target() {
    let script = Script::new();
    let (runtime, targets) = pair(script);
    script.serve_with(expose_and_panic);
    let memories = [(); 2].map(|()| runtime.allocate(BYTES.len(), MemoryKind::Host).unwrap());
    let reads = [0, 1].map(|n| Request::read(&targets[n], 0, &memories[n], ..));
    assert_eq!(codes(&finish(&runtime.submit(&reads).unwrap())), [INTERNAL, None]);
    assert!(memories[0].is_busy());
    assert_eq!(&*memories[1].bytes().unwrap(), BYTES);
    targets[1].resize(1).unwrap();
}
