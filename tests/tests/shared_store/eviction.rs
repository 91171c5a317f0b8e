//! A store so small that nearly every put evicts a segment whose journal another thread is writing.

use std::path::PathBuf;

use crate::MIB;
use crate::handle::{LARGE, key};
use crate::peer::{Peer, Request};

const VERSIONS: u64 = 40;

pub(crate) fn keeps_up_with_writers_in_a_small_store(directories: &[PathBuf]) {
    let mut peers = [(); 3].map(|()| Peer::open(directories, 4 * MIB));
    for (peer, first) in peers.iter_mut().zip([0, 2, 4]) {
        let keys = [LARGE, 1].map(|size| [key(size, first), key(size, first + 1)]).concat();
        peer.send(&Request::PutInThreads(keys, VERSIONS));
    }
    peers.iter_mut().for_each(|peer| assert_eq!(peer.receive::<Vec<String>>().first(), None));
    let [owner, first, second] = &mut peers;
    for size in [LARGE, 1] {
        let found = first.get(key(size, 0)..key(size, 6));
        assert!(found.iter().flatten().all(|&version| version == VERSIONS), "{found:?}");
    }
    second.put(0..1, 1);
    owner.expect(0..1, Some(1));
    owner.expect_no_damage();
    assert!(owner.status().statistics.evictions > 0);
}
