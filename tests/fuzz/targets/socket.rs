//! The store's socket. An attached process does its work while a proxy edits the messages both ways.
//!
//! An edit is a direction with a kind of change, a kind of message, a position and a value. It is
//! made once, to the first such message.
#![no_main]

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::ops::ControlFlow::Continue;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::{fs, thread};

use tutti::{Maintenance, MemoryKind, Result};
use tutti_fuzz::{Sandbox, edits, write_seeds};
use tutti_store::{KeyListing, Options, Span, Store, Value};

const CAPACITY_BYTES: u64 = 2 << 20;
const GREETING_BYTES: usize = 12;
const MESSAGE_KINDS: u8 = 32;
/// They are so long that no edits turn one into another.
const KEYS: [Key; 3] = [[1; _], [2; _], [3; _]];
const OWNERS_KEY: Key = [9; _];
const VALUE_BYTES: usize = 5000;

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::default);

type Key = [u8; 160];
type Edits = Mutex<Vec<(u8, u8, u8, u64)>>;

fn seeds() -> impl Iterator<Item = [u8; 12]> {
    let kinds = (0..MESSAGE_KINDS).flat_map(|kind| [(0, kind), (1, kind)]);
    kinds.map(|(direction, kind)| [direction, kind, 5, 0, 1, 0, 0, 0, 0, 0, 0, 0])
}

/// A message's first byte is its kind. That stays, as a request that turned into one with no reply
/// would only make its sender wait.
fn edit(message: &mut Vec<u8>, is_reply: bool, edits: &Edits) {
    let (own, mut edits) = (message[0], edits.lock().unwrap());
    let is_due =
        |edit: &mut (u8, u8, _, _)| (edit.0 % 2 == 1, edit.1 % MESSAGE_KINDS) == (is_reply, own);
    for (change, which, at, value) in edits.extract_if(.., is_due) {
        let at = 1 + (usize::from(which / MESSAGE_KINDS) << 8 | usize::from(at)) % message.len();
        let (bytes, end) = (value.to_le_bytes(), |count: usize| message.len().min(at + count));
        match change / 2 % 6 {
            width @ 0..4 => drop(message.splice(at..end(1 << width), bytes[..1 << width].to_vec())),
            4 => drop(message.splice(at..at, bytes[..usize::from(change) % 8 + 1].to_vec())),
            _ => drop(message.drain(at..end(value as usize % 64))),
        }
    }
}

fn forward(mut from: &UnixStream, mut to: &UnixStream, is_reply: bool, edits: &Edits) {
    let mut copy = || -> io::Result<()> {
        io::copy(&mut from.take(GREETING_BYTES as u64), &mut to)?;
        loop {
            let mut length = [0; 4];
            from.read_exact(&mut length)?;
            let mut message = vec![0; u32::from_le_bytes(length) as usize];
            from.read_exact(&mut message)?;
            edit(&mut message, is_reply, edits);
            to.write_all(&[&(message.len() as u32).to_le_bytes()[..], &message].concat())?;
        }
    };
    let _ = (copy(), from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}

/// Runs `work` while the proxy has the place of the owner's socket.
fn with_proxy(edits: &Edits, work: impl FnOnce()) {
    let [public, real, new] =
        ["kv.sock", "real", "new"].map(|name| SANDBOX.base.join("local").join(name));
    let (listener, is_over) = (UnixListener::bind(&new).unwrap(), AtomicBool::new(false));
    fs::hard_link(&public, &real).and_then(|()| fs::rename(&new, &public)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for client in listener.incoming().take_while(|_| !is_over.load(SeqCst)) {
                let pair = Arc::new((client.unwrap(), UnixStream::connect(&real).unwrap()));
                let other = pair.clone();
                scope.spawn(move || forward(&pair.0, &pair.1, false, edits));
                scope.spawn(move || forward(&other.1, &other.0, true, edits));
            }
        });
        work();
        is_over.store(true, SeqCst);
        UnixStream::connect(&public).unwrap();
    });
}

fn open() -> Result<Store> {
    Store::open(SANDBOX.runtime.clone(), &Options::new(CAPACITY_BYTES).scheme("file"))
}

/// A key's value is its own byte, repeated.
fn put(store: &Store, keys: &[Key]) -> Result<Vec<Result<()>>> {
    let value = |key: &Key| {
        let memory = Arc::new(SANDBOX.runtime.register(vec![key[0]; VALUE_BYTES]).unwrap());
        [0..100, 100..VALUE_BYTES]
            .into_iter()
            .fold(Value::new(), |value, part| value.part([Span::new(&memory, part)]))
    };
    store.put(keys, keys.iter().map(value).collect())
}

/// Returns whether the key hit.
fn get(store: &Store, key: Key) -> bool {
    let memory = Arc::new(SANDBOX.runtime.allocate(VALUE_BYTES, MemoryKind::Host).unwrap());
    let hits = store.get(&[key], vec![Span::new(&memory, 0..VALUE_BYTES).into()], ..);
    let is_hit = hits.is_ok_and(|hits| hits == [Ok(true)]);
    assert!(!is_hit || *memory.bytes().unwrap() == [key[0]; VALUE_BYTES], "wrong bytes");
    is_hit
}

/// Any call may fail.
fn use_attached(store: &Store) {
    let _ = put(store, &KEYS[1..]);
    KEYS.into_iter().for_each(|key| _ = get(store, key));
    let _ = (store.contains(&KEYS), store.part_sizes(&KEYS), store.delete(&KEYS[2..]));
    let _ = (store.flush(), store.prometheus(), store.status(), store.health());
    let _ = (store.list_keys(&mut KeyListing::default()), store.verify(|_| Continue(())));
    let _ = store.maintain(&Maintenance::Scrub, |_| Continue(()));
    let _ = (store.forget("other"), store.clear(Some("other")), store.close());
}

libfuzzer_sys::fuzz_target!(init: write_seeds(seeds()), |input: &[u8]| {
    SANDBOX.reset();
    let owner = open().unwrap();
    put(&owner, &KEYS[..2]).unwrap();
    with_proxy(&Mutex::new(edits(input).collect()), || open().iter().for_each(use_attached));
    KEYS.into_iter().for_each(|key| _ = get(&owner, key));
    assert!(put(&owner, &[OWNERS_KEY]) == Ok(vec![Ok(())]) && get(&owner, OWNERS_KEY), "the owner is broken");
    assert!(owner.statistics().unwrap().used_bytes <= CAPACITY_BYTES);
    owner.close().unwrap();
    let reopened = open().unwrap();
    KEYS.into_iter().for_each(|key| _ = get(&reopened, key));
    assert!(get(&reopened, OWNERS_KEY), "a flushed value is lost");
});
