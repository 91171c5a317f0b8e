use tutti_daemon_protocol::wire::AcquireNvmeSlicesRequest;

use super::*;
use crate::config::tests::read;
use crate::process::Liveness;
use crate::select::select;

pub(crate) fn lease(number: u64, queues: u32, devices: &[i32]) -> Lease {
    let owner = Owner { pid: number as u32, uid: None, life: Liveness::Hidden };
    Lease { id: LeaseId(number, 0), owner, accel_id: 0, queues, devices: devices.into() }
}

#[test]
fn a_timeout_or_an_exit_expires_a_lease() {
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    let mut table = LeaseTable::new([(0, 9)]);
    (1..=3).for_each(|number| table.insert(lease(number, 1, &[0]), start));
    assert_eq!(table.expired(start + second * 30, second * 30, |_| false), []);
    [2, 3].into_iter().for_each(|number| table.renew(LeaseId(number, 0), start + second * 30));
    assert_eq!(
        table.expired(start + second * 31, second * 30, |owner| owner.pid == 3),
        [(LeaseId(1, 0), Expiry::TimedOut), (LeaseId(3, 0), Expiry::ProcessGone)]
    );
}

#[test]
fn a_stalled_daemon_does_not_time_out_its_clients() {
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    let mut table = LeaseTable::new([(0, 9)]);
    table.insert(lease(1, 1, &[0]), start);
    table.discount_stall(second * 100, start + second * 105);
    let expired = |at: u32| table.expired(start + second * at, second * 30, |_| false).len();
    assert_eq!((expired(130), expired(131)), (0, 1));
}

/// Compares every decision and every budget with plain counters.
#[test]
fn random_requests_keep_the_table_exact() {
    const CAPACITY: u32 = 20;
    let yaml = "
        accelerators: [{accel_id: 0, view_root: a}, {accel_id: 1, view_root: b}]
        queue_pool: {default_per_client: 3, max_per_client: 8}
        nvmes:
          - {device_id: 0, backing_mount_path: c, allowed_accel_ids: [1]}
          - {device_id: 1, backing_mount_path: d}
          - {device_id: 2, backing_mount_path: e}
          - {device_id: 3, backing_mount_path: f}";
    let config = read(yaml, "/").unwrap();
    let mut table = LeaseTable::new((0..4).map(|device| (device, CAPACITY)));
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::<Lease>::new());
    let mut grants = 0;
    for step in 0..20_000 {
        if !live.is_empty() && random.u8(..3) == 0 {
            let ended = live.swap_remove(random.usize(..live.len()));
            assert_eq!(table.remove(ended.id).as_ref(), Some(&ended));
            assert_eq!(table.remove(ended.id), None);
        }
        let held = |device| -> u32 {
            live.iter().filter(|one| one.devices.contains(&device)).map(|one| one.queues).sum()
        };
        (0..4).for_each(|device| assert_eq!(table.budget(device).reserved, held(device)));

        let mut device_ids = vec![0, 1, 2, 3, 4];
        random.shuffle(&mut device_ids);
        device_ids.truncate(random.usize(..4));
        let (accel_id, asked, down) = (random.i32(0..2), random.i32(-1..12), random.i32(0..12));
        let request = AcquireNvmeSlicesRequest {
            accel_id,
            selection: device_ids.len().min(2) as i32,
            device_ids: device_ids.clone(),
            queues_per_controller: asked,
            ..AcquireNvmeSlicesRequest::default()
        };
        let queues = if asked > 0 { asked.min(8) as u32 } else { 3 };
        let serves = |&id: &i32| {
            id < 4 && id != down && (id, accel_id) != (0, 0) && held(id) + queues <= CAPACITY
        };
        let expected = match device_ids[..] {
            [] => (0..4).find(serves).map(|id| vec![id]),
            _ => device_ids.iter().all(serves).then_some(device_ids),
        };
        let chosen = select(&config, &table, &request, |id| (id == down).then(String::new)).ok();
        let chosen = chosen.map(|one| (one.queues, one.drives.iter().map(|d| d.0).collect()));
        assert_eq!(chosen, expected.map(|devices| (queues, devices)), "step {step}");
        if let Some((queues, devices)) = chosen {
            live.push(lease(step, queues, &devices));
            table.insert(lease(step, queues, &devices), Instant::now());
            grants += 1;
        }
    }
    assert!((2_000..18_000).contains(&grants), "{grants} grants: too few grants or refusals");
}
