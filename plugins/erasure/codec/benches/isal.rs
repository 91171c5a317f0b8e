//! Compares Tutti's codec with Intel's ISA-L, alternating on one core and on the same memory.
//!
//! `cargo bench -p tutti-ec --bench isal -- PATH/TO/libisal.so.2 [BLOCK_BYTES]`
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use libloading::{Library, Symbol};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use tutti_ec::{Codec, Matrix, SECTOR_BYTES};

const SHAPES: [(usize, usize); 3] = [(4, 2), (8, 3), (10, 4)];
/// Far more than a processor's caches.
const STREAM_BYTES: usize = 1 << 30;
const PAIRS: usize = 31;
const SAMPLE_TIME: Duration = Duration::from_millis(25);

struct Isal<'a> {
    cauchy: Symbol<'a, unsafe extern "C" fn(*mut u8, c_int, c_int)>,
    invert: Symbol<'a, unsafe extern "C" fn(*mut u8, *mut u8, c_int) -> c_int>,
    tables: Symbol<'a, unsafe extern "C" fn(c_int, c_int, *const u8, *mut u8)>,
    encode: Symbol<'a, unsafe extern "C" fn(c_int, c_int, c_int, *const u8, Blocks, Blocks)>,
    crc: Symbol<'a, unsafe extern "C" fn(*const u8, c_int, u32) -> u32>,
}

type Blocks = *const *mut u8;

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Encode,
    /// The first K data blocks, from the others and the parity.
    Recover,
    EncodeWithCrc,
}

/// One task, ready for both sides. It reads a stripe's first N blocks and writes the last K.
struct Case<'a> {
    task: Task,
    codec: Codec,
    isal: &'a Isal<'a>,
    /// ISA-L's tables are prepared outside the timing, while Tutti looks up its own in every call.
    tables: Vec<u8>,
    block_bytes: usize,
    crcs: Vec<u32>,
}

type List<T> = arrayvec::ArrayVec<T, 16>;
type Side<'a> = fn(&mut Case<'a>, &mut [u8]);

impl<'a> Case<'a> {
    fn new(isal: &'a Isal, task: Task, (n, k): (usize, usize), block_bytes: usize) -> Self {
        let (mut matrix, mut inverse) = (vec![0; (n + k) * n], vec![0; n * n]);
        let mut tables = vec![0; 32 * n * k];
        // SAFETY: each buffer has the size that ISA-L documents for this shape.
        unsafe {
            (isal.cauchy)(matrix.as_mut_ptr(), (n + k) as c_int, n as c_int);
            let mut rows = &matrix[n * n..];
            if task == Task::Recover {
                let survivors = matrix[k * n..].as_mut_ptr();
                assert_eq!((isal.invert)(survivors, inverse.as_mut_ptr(), n as c_int), 0);
                rows = &inverse;
            }
            (isal.tables)(n as c_int, k as c_int, rows.as_ptr(), tables.as_mut_ptr());
        }
        let codec = Codec::new(n, k, Matrix::Cauchy).expect("the shapes are valid");
        let crcs = vec![0; (n + k) * block_bytes.div_ceil(SECTOR_BYTES)];
        Self { task, codec, isal, tables, block_bytes, crcs }
    }

    fn tutti(&mut self, stripe: &mut [u8]) {
        let (n, k) = (self.codec.data_blocks(), self.codec.parity_blocks());
        let mut blocks: List<_> = stripe.chunks_mut(self.block_bytes).collect();
        let (read, written) = blocks.split_at_mut(n);
        let result = match self.task {
            Task::Encode => self.codec.create(read, written),
            Task::EncodeWithCrc => self.codec.create_with_crc(read, written, &mut self.crcs),
            Task::Recover => {
                let present: List<_> = (k..).zip(&*read).collect();
                self.codec
                    .recover(&present, &mut written.iter_mut().enumerate().collect::<List<_>>())
            }
        };
        result.expect("the blocks fit the shape");
    }

    fn isal(&mut self, stripe: &mut [u8]) {
        let (n, k) = (self.codec.data_blocks(), self.codec.parity_blocks());
        let blocks: List<_> = stripe.chunks_mut(self.block_bytes).map(<[u8]>::as_mut_ptr).collect();
        let (length, tables) = (self.block_bytes as c_int, self.tables.as_ptr());
        let (read, written) = (blocks.as_ptr(), blocks[n..].as_ptr());
        // SAFETY: the stripe holds N+K blocks of that length, and the tables are for that shape.
        unsafe { (self.isal.encode)(length, n as c_int, k as c_int, tables, read, written) };
        if self.task == Task::EncodeWithCrc {
            for (crc, sector) in self.crcs.iter_mut().zip(stripe.chunks(SECTOR_BYTES)) {
                // SAFETY: it reads only the sector.
                *crc = !unsafe { (self.isal.crc)(sector.as_ptr(), sector.len() as c_int, !0) };
            }
        }
    }

    /// Both sides' GB/s of data, and their ratios, each sorted.
    fn compare(&mut self, memory: &mut [u8], stripe_bytes: usize) -> [Vec<f64>; 3] {
        let data_bytes = self.codec.data_blocks() * self.block_bytes;
        let sides: [Side; 2] = [Self::tutti, Self::isal];
        let [tutti, isal] = sides.map(|side| {
            memory[data_bytes..stripe_bytes].fill(0xee);
            self.crcs.fill(0);
            side(self, &mut memory[..stripe_bytes]);
            (memory[..stripe_bytes].to_vec(), self.crcs.clone())
        });
        assert!(tutti == isal, "the two sides give different bytes");

        let mut starts = (0..memory.len() / stripe_bytes).map(|at| at * stripe_bytes).cycle();
        let calls_between_clocks = (4_usize << 20).div_ceil(stripe_bytes);
        let mut samples = [const { Vec::new() }; 3];
        for pair in 0..PAIRS {
            for side in [pair % 2, 1 - pair % 2] {
                let (start, mut calls) = (Instant::now(), 0);
                while start.elapsed() < SAMPLE_TIME {
                    for at in starts.by_ref().take(calls_between_clocks) {
                        sides[side](self, &mut memory[at..at + stripe_bytes]);
                    }
                    calls += calls_between_clocks;
                }
                samples[side].push((calls * data_bytes) as f64 / start.elapsed().as_nanos() as f64);
            }
            samples[2].push(samples[0][pair] / samples[1][pair]);
        }
        samples.iter_mut().for_each(|sample| sample.sort_by(f64::total_cmp));
        samples
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let path = arguments.next().ok_or("give the path of libisal.so.2, version 2.32 or later")?;
    let block_bytes = arguments.next().map_or(Ok(64 << 10), |text| text.parse::<usize>())?;
    if block_bytes % SECTOR_BYTES != 0 || !(1..=16 << 20).contains(&block_bytes) {
        return Err("give a block size that is a multiple of 4096, up to 16 MiB".into());
    }
    // SAFETY: the user vouches that this is ISA-L.
    let library = unsafe { Library::new(&path) }?;
    // SAFETY: the signatures are those of its headers.
    let (isal, version) = unsafe {
        let isal = Isal {
            cauchy: library.get(b"gf_gen_cauchy1_matrix")?,
            invert: library.get(b"gf_invert_matrix")?,
            tables: library.get(b"ec_init_tables")?,
            encode: library.get(b"ec_encode_data")?,
            crc: library.get(b"crc32_iscsi")?,
        };
        (isal, library.get::<unsafe extern "C" fn() -> u32>(b"isal_get_version")?())
    };
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    sched_setaffinity(None, &core)?;
    let mut memory = vec![0; STREAM_BYTES + SECTOR_BYTES];
    let aligned = memory.as_ptr().align_offset(SECTOR_BYTES);
    let memory = &mut memory[aligned..][..STREAM_BYTES];
    fastrand::Rng::with_seed(1).fill(memory);

    let ([_, major, minor, patch], engine) = (version.to_be_bytes(), tutti_ec::Engine::best());
    println!("{engine} against ISA-L {major}.{minor}.{patch}, blocks of {block_bytes} bytes");
    println!("GB/s of data, as medians of {PAIRS} pairs\n");
    println!("| Task | Shape | Blocks | Tutti | ISA-L | Ratio | Quartiles |");
    println!("|---|---|---|--:|--:|--:|---|");
    let tasks = [
        ("encode", Task::Encode),
        ("recover", Task::Recover),
        ("encode + CRC", Task::EncodeWithCrc),
    ];
    for (name, task) in tasks {
        for (n, k) in SHAPES {
            let (mut case, stripe) =
                (Case::new(&isal, task, (n, k), block_bytes), (n + k) * block_bytes);
            for (residency, bytes) in [("in cache", stripe), ("streaming", STREAM_BYTES)] {
                let samples = case.compare(&mut memory[..bytes], stripe);
                let [ours, theirs, ratio] = samples.each_ref().map(|sample| sample[PAIRS / 2]);
                let (low, high) = (samples[2][PAIRS / 4], samples[2][PAIRS * 3 / 4]);
                println!(
                    "| {name} | {n}+{k} | {residency} | {ours:.1} | {theirs:.1} | {ratio:.2} | \
                     {low:.2} to {high:.2} |"
                );
            }
        }
    }
    Ok(())
}
