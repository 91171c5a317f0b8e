use fastrand::Rng;

use super::*;

const SECTORS: Alignment = Alignment { block: 512, memory: 512, page: 4096, scatter_min: 1 };
const PAGES: Alignment = Alignment { block: 4096, memory: 4096, page: 4096, scatter_min: 1 };

fn fragment(direction: Direction, offset: u64, address: usize, length: usize) -> Fragment {
    let (request, drive, file, failures) = (0, 0, 0, 0);
    let (alignment, limit) = (PAGES, u64::MAX);
    Fragment {
        request,
        drive,
        file,
        alignment,
        direction,
        offset,
        address,
        length,
        limit,
        failures,
    }
}

fn commands(fragments: &mut [Fragment], file_size: u64) -> Vec<(Route, Range<u64>)> {
    let mut planner = Planner::default();
    planner.plan(fragments, |_| Some(file_size));
    planner.commands.into_iter().map(|command| (command.route, command.span)).collect()
}

#[test]
fn shuffled_neighbours_merge_up_to_the_command_limit() {
    let block = |n: usize| fragment(Direction::Read, n as u64 * 32768, n * 65536, 32768);
    let mut fragments: Vec<_> = (0..80).map(block).collect();
    Rng::with_seed(1).shuffle(&mut fragments);
    let expected = [(Route::Direct, 0..2 << 20), (Route::Direct, 2 << 20..80 * 32768)];
    assert_eq!(commands(&mut fragments, 0), expected);
}

#[test]
fn neighbours_do_not_merge_across_an_extents_end() {
    let block =
        |(n, limit): (u64, _)| Fragment { limit, ..fragment(Direction::Read, n * 4096, 0, 4096) };
    let expected = [(Route::Direct, 0..8192), (Route::Direct, 8192..12288)];
    assert_eq!(commands(&mut [(0, 8192), (1, 8192), (2, 65536)].map(block), 0), expected);
}

#[test]
fn short_scattered_neighbours_are_gathered_where_the_drive_prefers() {
    let alignment = Alignment { scatter_min: 16 << 10, ..PAGES };
    let block = |n: usize, stride| Fragment {
        alignment,
        ..fragment(Direction::Write, n as u64 * 4096, n * stride, 4096)
    };
    let mut scattered: Vec<_> = (0..40).chain([50]).map(|n| block(n, 8192)).collect();
    let expected = [
        (Route::Bounce, 0..131_072),
        (Route::Bounce, 131_072..163_840),
        (Route::Direct, 204_800..208_896),
    ];
    assert_eq!(commands(&mut scattered, 1 << 20), expected);
    let mut together: Vec<_> = (0..40).map(|n| block(n, 4096)).collect();
    assert_eq!(commands(&mut together, 1 << 20), [(Route::Direct, 0..163_840)]);
}

#[test]
fn only_the_edges_of_a_write_leave_the_direct_route() {
    let mut fragments = [fragment(Direction::Write, 4000, 4000, 8400)];

    for (size, last) in [(16384, Route::Edge), (12400, Route::Tail)] {
        let expected = [(Route::Edge, 0..4096), (Route::Direct, 4096..12288), (last, 12288..size)];
        assert_eq!(commands(&mut fragments, size), expected);
    }
}

#[test]
fn packed_odd_writes_have_an_edge_only_at_their_end() {
    let block = |n: usize| fragment(Direction::Write, n as u64 * 2112, n * 8192 + 8, 2112);
    let mut fragments: Vec<_> = (0..20).map(block).collect();
    let expected = [(Route::Bounce, 0..40960), (Route::Edge, 40960..45056)];
    assert_eq!(commands(&mut fragments, 1 << 20), expected);
}

#[test]
fn drives_take_turns() {
    let on =
        |n: usize| Fragment { drive: n / 3, ..fragment(Direction::Read, n as u64 * 8192, 0, 4096) };
    let mut planner = Planner::default();
    planner.plan(&mut (0..8).map(on).collect::<Vec<_>>(), |_| Some(0));
    let drives = planner.commands.iter().map(|command| planner.parts[command.parts.start].drive);
    assert_eq!(drives.collect::<Vec<_>>(), [0, 1, 2, 0, 1, 2, 0, 1]);
}

/// Fragments that are often neighbours, and the size of each file.
fn random_fragments(rng: &mut Rng) -> (Vec<Fragment>, [u64; 6]) {
    let sizes = [(); 6].map(|()| (3 << 20) + rng.u64(..3) * rng.u64(..5000));
    let mut fragments: Vec<Fragment> = Vec::new();
    for request in 0..rng.usize(1..400) {
        let grain = [1, 512, 4096, 4096][rng.usize(..4)];
        let direction = if rng.bool() { Direction::Read } else { Direction::Write };
        let (file, offset, direction) = match fragments.last() {
            Some(last) if rng.u8(..4) > 0 => (last.file, last.end(), last.direction),
            _ => (rng.usize(..6), rng.u64(..3 << 20) / grain * grain, direction),
        };
        let alignment = [PAGES, SECTORS, Alignment::NONE][file % 3];
        let longest = COMMAND_BYTES_MAX as u64 - offset % u64::from(alignment.block);
        let length = rng.u64(1..=1 << rng.clone().u8(..21)).next_multiple_of(grain);
        let length = length.min(longest).min(sizes[file] - offset) as usize;
        let address = (request << 21) + if rng.bool() { offset as usize % 4096 } else { 7 };
        let (drive, failures) = (file / 2, u8::from(rng.u8(..30) == 0));
        let fields = fragment(direction, offset, address, length);
        let fragment = Fragment { request, drive, file, alignment, failures, ..fields };
        fragments.extend((length > 0).then_some(fragment));
    }
    (fragments, sizes)
}

fn check_command(command: &PlannedCommand, parts: &[Fragment], file_size: u64) {
    let (PlannedCommand { route, span, .. }, first) = (command, parts[0]);
    let (block, length) = (u64::from(first.alignment.block), (span.end - span.start) as usize);
    let writes = first.direction == Direction::Write;
    assert!(length <= COMMAND_BYTES_MAX && parts.len() <= FRAGMENTS_PER_COMMAND_MAX);
    for part in parts {
        assert_eq!((part.file, part.direction), (first.file, first.direction));
        assert!(span.start <= part.offset && part.end() <= span.end);
        assert!(part.failures == 0 || parts.len() == 1);
    }
    let page = u64::from(first.alignment.page);
    let tail = if file_size.is_multiple_of(block) { file_size } else { file_size / page * page };
    if *route == Route::Tail {
        assert!(writes && span.start >= tail);
    } else {
        assert_eq!((span.start % block, span.end % block), (0, 0));
        assert!(!writes || span.end <= tail);
    }
    let tiles = (first.offset, parts[parts.len() - 1].end()) == (span.start, span.end)
        && parts.windows(2).all(|pair| pair[0].end() == pair[1].offset);
    let is_aligned = |part: &Fragment| {
        part.address.is_multiple_of(first.alignment.memory as usize)
            && part.length.is_multiple_of(block as usize)
    };
    match route {
        Route::Direct => assert!(tiles && parts.iter().all(is_aligned)),
        Route::Bounce => assert!(length <= BOUNCE_BYTES_MAX && (tiles || !writes)),
        Route::Edge => assert!(writes && length as u64 == block),
        Route::Tail => assert!(tiles),
    }
}

#[test]
fn random_plans_move_each_byte_once_by_a_legal_command() {
    let mut planner = Planner::default();
    for seed in 0..300 {
        println!("seed {seed}");
        let (mut fragments, sizes) = random_fragments(&mut Rng::with_seed(seed));
        planner.plan(&mut fragments, |fragment| Some(sizes[fragment.file]));
        let mut planned = Vec::new();
        for command in &planner.commands {
            let parts = &planner.parts[command.parts.clone()];
            check_command(command, parts, sizes[parts[0].file]);
            planned.extend_from_slice(parts);
        }
        planned.sort_by_key(|part| (part.request, part.offset));
        fragments.sort_by_key(|fragment| fragment.request);
        let mut planned = planned.into_iter();
        for mut rest in fragments {
            while rest.length > 0 {
                let part = planned.next().expect("every byte is planned");
                let start =
                    |of: Fragment| (of.request, of.file, of.direction, of.offset, of.address);
                assert_eq!(start(part), start(rest));
                rest = rest.skip(part.length);
            }
        }
        assert!(planned.next().is_none());
    }
}
