//! Two runtimes on one set.

use tutti::Code;

use super::*;

#[test]
fn an_object_has_readers_or_one_writer() {
    let (store, mut bytes) = set_with_one_object();
    let (one, two) = (store.start(), store.start());
    let (mine, theirs) = (one.open("ec://a").unwrap(), two.open("ec://a").unwrap());
    same(&read(&two, &theirs, 0, SIZE).unwrap(), &bytes);
    refused(write(&one, &mine, 7, b"new"), Code::Busy, "another runtime");
    drop(theirs);
    write(&one, &mine, 7, b"new").unwrap();
    refused(two.open("ec://a"), Code::Busy, "another runtime");
    drop(mine);
    bytes[7..10].copy_from_slice(b"new");
    same(&get(&two, "ec://a").unwrap(), &bytes);
}

#[test]
fn deleting_the_lock_files_lets_no_second_writer_in() {
    let (store, mut bytes) = set_with_one_object();
    let one = store.start();
    let mine = one.open("ec://a").unwrap();
    write(&one, &mine, 7, b"new").unwrap();
    store.drives.iter().for_each(|drive| fs::remove_file(drive.join("erasure/locks")).unwrap());
    let two = store.start();
    refused(two.open("ec://a"), Code::Busy, "another runtime");
    drop(put(&one, "ec://b", b"more"));
    maintain(&one, &Maintenance::Scrub);
    mine.flush().unwrap();
    drop(mine);
    bytes[7..10].copy_from_slice(b"new");
    same(&get(&two, "ec://a").unwrap(), &bytes);
    assert!(two.health("ec").unwrap().is_healthy());
}

#[test]
fn runtimes_that_start_and_name_objects_at_once_lose_none() {
    let store = Store::erasure(2, 1, UNIT);
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let store = &store;
            scope.spawn(move || {
                let runtime = store.start();
                for number in 0..10 {
                    let temporary = format!("ec://new{thread}");
                    drop(put(&runtime, &temporary, &[thread, number]));
                    runtime.rename(&temporary, &format!("ec://{thread}/{number}")).unwrap();
                }
            });
        }
    });
    let runtime = store.start();
    assert_eq!(runtime.list("ec://").unwrap().len(), 30);
    for (thread, number) in (0..3).flat_map(|thread| (0..10).map(move |number| (thread, number))) {
        assert_eq!(get(&runtime, &format!("ec://{thread}/{number}")).unwrap(), [thread, number]);
    }
}
