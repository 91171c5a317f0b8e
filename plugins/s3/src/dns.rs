//! Spreads connections over a server's addresses, as Amazon's service is fastest that way.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// The time for connecting is divided among the addresses of each IP version, so few are tried.
const TRIED_ADDRESSES_MAX: usize = 2;

#[derive(Default)]
pub(crate) struct RoundRobin(AtomicUsize);

impl Resolve for RoundRobin {
    fn resolve(&self, name: Name) -> Resolving {
        let turn = self.0.fetch_add(1, Relaxed);
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            Ok(Box::new(choose(found, turn).into_iter()) as Addrs)
        })
    }
}

/// The IP version that the system prefers stays first.
fn choose(found: Vec<SocketAddr>, turn: usize) -> Vec<SocketAddr> {
    let prefers_ipv4 = found.first().is_some_and(SocketAddr::is_ipv4);
    let versions = found.into_iter().partition::<Vec<_>, _>(|it| it.is_ipv4() == prefers_ipv4);
    let in_turn = |mut addresses: Vec<_>| {
        let first = turn % addresses.len().max(1);
        addresses.rotate_left(first);
        addresses.into_iter().take(TRIED_ADDRESSES_MAX)
    };
    <[_; 2]>::from(versions).into_iter().flat_map(in_turn).collect()
}

#[test]
fn addresses_take_turns_within_each_ip_version() {
    let [a, b, c, other] = ["192.0.2.1:0", "192.0.2.2:0", "192.0.2.3:0", "[2001:db8::1]:0"]
        .map(|text| text.parse().unwrap());
    assert_eq!(choose(vec![a, other, b, c], 0), [a, b, other]);
    assert_eq!(choose(vec![a, other, b, c], 5), [c, a, other]);
    assert_eq!(choose(vec![other, a], 1), [other, a]);
}
