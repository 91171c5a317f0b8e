//! Each task against the portable engine, and recovery against the blocks that were lost.

use fastrand::Rng;
use tutti_ec::{BLOCKS_MAX, Codec, Engine, Matrix, Task};

use crate::matrices::product;
use crate::subject::{Block, Call, Subject, contents, poisoned, random};

/// Around the size of every engine's step, of a sector, and of a GPU's tiles.
pub(crate) const LENGTHS: [usize; 24] = [
    0, 1, 7, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 1000, 2049, 4095, 4096, 4097, 4112, 4224,
    8191, 8192, 8209, 20_011,
];

/// The data and then its parity, by the portable engine.
pub(crate) fn stripe(codec: &Codec, mut data: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let (n, k) = (codec.data_blocks(), codec.parity_blocks());
    let portable = Subject::Host(Engine::Portable).multiplier(n, codec.coefficients());
    let mut parity = poisoned(k, data[0].len());
    portable.galois_mul(&data, &mut parity).unwrap();
    data.extend(parity);
    data
}

fn pick(blocks: &[Vec<u8>], numbers: &[usize]) -> Vec<Vec<u8>> {
    numbers.iter().map(|&index| blocks[index].clone()).collect()
}

fn shuffled(rng: &mut Rng, count: usize) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..count).collect();
    rng.shuffle(&mut numbers);
    numbers
}

/// Creates, updates and recovers, with each block up to `skew_max` bytes off alignment.
fn all_tasks(subject: &Subject, codec: &Codec, length: usize, skew_max: usize) {
    let (n, k) = (codec.data_blocks(), codec.parity_blocks());
    let mut rng = Rng::with_seed((length * n + k) as u64);
    let mut skews = rng.fork();
    let mut check = |task, call, inputs: &[Vec<u8>], outputs: &[Vec<u8>], expected: &[Vec<u8>]| {
        let [inputs, mut outputs] = [inputs, outputs].map(|blocks| -> Vec<_> {
            blocks.iter().map(|bytes| Block::new(bytes, skews.usize(..=skew_max))).collect()
        });
        subject.run(call, &inputs, &mut outputs).unwrap();
        assert!(contents(&outputs) == expected, "{task}, {n}+{k}, {length} bytes, skew {skew_max}");
    };
    let (old, blank) = (stripe(codec, random(&mut rng, n, length)), poisoned(k, length));
    check("create", Call::Create(codec), &old[..n], &blank, &old[n..]);

    let changed = &shuffled(&mut rng, n)[..rng.usize(1..=n)];
    let (mut data, mut changes) = (old[..n].to_vec(), Vec::new());
    for &index in changed {
        rng.fill(&mut data[index]);
        changes.extend([old[index].clone(), data[index].clone()]);
    }
    check("update", Call::Update(codec, changed), &changes, &old[n..], &stripe(codec, data)[n..]);

    let order = shuffled(&mut rng, n + k);
    let (kept, lost) = order.split_at(n);
    let call = Call::Recover(codec, kept, lost);
    check("recover", call, &pick(&old, kept), &blank, &pick(&old, lost));
}

pub(crate) fn odd_lengths_and_addresses(subject: &Subject) {
    for (n, k) in [(4, 2), (8, 3), (10, 4), (3, 7)] {
        let codec = subject.codec(n, k, Matrix::Cauchy);
        for length in LENGTHS {
            [0, 63].into_iter().for_each(|skew_max| all_tasks(subject, &codec, length, skew_max));
        }
    }
}

pub(crate) fn every_number_of_rows_and_the_widest_shapes(subject: &Subject) {
    for k in 1..=13 {
        all_tasks(subject, &subject.codec(5, k, Matrix::Cauchy), 8192 + 300, 0);
    }
    for (n, k) in [(1, 1), (33, 5), (255, 1), (1, 255), (128, 128)] {
        let codec = subject.codec(n, k, Matrix::Cauchy);
        [0, 63].into_iter().for_each(|skew_max| all_tasks(subject, &codec, 277, skew_max));
    }
}

pub(crate) fn every_product_of_two_bytes(subject: &Subject) {
    let bytes: Vec<u8> = (0..=255).collect();
    let matrix = subject.multiplier(1, &bytes);
    let times = |a| bytes.iter().map(|&b| product(a, b)).collect();
    let products: Vec<_> = (0..=255).map(times).collect();
    assert!(subject.makes(Call::GaloisMul(&matrix), &[bytes], &products));
}

pub(crate) fn every_loss_recovers(subject: &Subject) {
    for matrix in [Matrix::Cauchy, Matrix::Vandermonde] {
        for (n, k, patterns) in [(4, 2, 21), (8, 3, 231), (10, 4, 1470)] {
            let codec = subject.codec(n, k, matrix);
            let blocks = stripe(&codec, random(&mut Rng::with_seed(1), n, 131));
            let losses: Vec<_> =
                (1..1_usize << (n + k)).filter(|loss| loss.count_ones() as usize <= k).collect();
            assert_eq!(losses.len(), patterns);
            for loss in losses {
                let (lost, kept): (Vec<_>, Vec<_>) = (0..n + k).partition(|at| loss >> at & 1 == 1);
                let call = Call::Recover(&codec, &kept, &lost);
                let is_right = subject.makes(call, &pick(&blocks, &kept), &pick(&blocks, &lost));
                assert!(is_right, "{matrix:?} {n}+{k} without {lost:?}");
            }
        }
    }
}

pub(crate) fn some_of_the_lost_from_more_than_enough(subject: &Subject) {
    let codec = subject.codec(3, 4, Matrix::Cauchy);
    let blocks = stripe(&codec, random(&mut Rng::with_seed(2), 3, 200));
    let mut present = pick(&blocks, &[6, 4, 1, 3]);
    // Only the lowest three are read.
    present[0].fill(0);
    let call = Call::Recover(&codec, &[6, 4, 1, 3], &[5, 0]);
    assert!(subject.makes(call, &present, &pick(&blocks, &[5, 0])));
}

pub(crate) fn asking_for_nothing_changes_nothing(subject: &Subject) {
    let (codec, blocks) =
        (subject.codec(2, 2, Matrix::Cauchy), random(&mut Rng::with_seed(3), 2, 300));
    assert_eq!(subject.outputs_of(Call::Update(&codec, &[]), &[], &blocks), blocks);
    assert!(subject.outputs_of(Call::Recover(&codec, &[0, 3], &[]), &blocks, &[]).is_empty());
}

pub(crate) fn capabilities(subject: &Subject) {
    let can = subject.capabilities();
    for task in [Task::Create, Task::Update, Task::Recover, Task::GaloisMul] {
        assert!(can.tasks.contains(&task), "{task:?}");
    }
    assert_eq!(can.tasks.contains(&Task::CreateWithCrc), subject.engine().is_some());
    assert_eq!(can.matrices, ["cauchy", "vandermonde", "raw"]);
    assert_eq!(can.blocks_max, BLOCKS_MAX);
    assert!(can.block_bytes_max >= 1 << 40);
    // The longest lists that it claims do work: the identity gives the sources back.
    let side = can.list_length_max;
    let identity: Vec<u8> = (0..side * side).map(|at| (at / side == at % side).into()).collect();
    let (matrix, blocks) =
        (subject.multiplier(side, &identity), random(&mut Rng::with_seed(4), side, 130));
    assert!(subject.makes(Call::GaloisMul(&matrix), &blocks, &blocks));
}

pub(crate) fn threads_share_a_codec_past_the_size_of_its_cache() {
    // Each of these patterns takes over 10 KiB of the cache's 4 MiB.
    let (subject, n, k) = (Subject::Host(Engine::best()), 100, 16);
    let codec = subject.codec(n, k, Matrix::Cauchy);
    let blocks = stripe(&codec, random(&mut Rng::with_seed(5), n, 3));
    let recover_many = || {
        for seed in (0..400).chain(0..10) {
            let order = shuffled(&mut Rng::with_seed(seed), n + k);
            let (kept, lost) = order.split_at(n);
            let call = Call::Recover(&codec, kept, lost);
            assert!(subject.makes(call, &pick(&blocks, kept), &pick(&blocks, lost)));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(recover_many);
        recover_many();
    });
}
