//! One way to call any engine, on blocks at chosen addresses and between guard bytes.

#[cfg(feature = "cuda")]
use tutti_ec::cuda::{Gpu, cudarc::driver::CudaSlice};
use tutti_ec::{Capabilities, Change, Codec, Engine, Matrix, Multiplier, Result};

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 256;

/// Bytes that start `skew` past an aligned address, on the host and on a GPU alike.
pub(crate) struct Block {
    storage: Vec<u8>,
    aligned: usize,
    start: usize,
    length: usize,
}

impl Block {
    pub(crate) fn new(bytes: &[u8], skew: usize) -> Self {
        let mut storage = vec![GUARD; bytes.len() + skew + 3 * GUARD_BYTES];
        let aligned = storage.as_ptr().align_offset(GUARD_BYTES);
        let start = aligned + GUARD_BYTES + skew;
        storage[start..][..bytes.len()].copy_from_slice(bytes);
        Self { storage, aligned, start, length: bytes.len() }
    }

    /// The contents, after checking that nothing around them was written.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let before = &self.storage[self.aligned..][..GUARD_BYTES];
        let near = &self.storage[self.start - GUARD_BYTES..self.start];
        let after = &self.storage[self.start + self.length..][..GUARD_BYTES];
        assert!([before, near, after] == [[GUARD; GUARD_BYTES]; 3], "written out of bounds");
        self.as_ref().to_vec()
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.storage[self.start..][..self.length]
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.length]
    }
}

pub(crate) fn aligned(blocks: &[Vec<u8>]) -> Vec<Block> {
    blocks.iter().map(|bytes| Block::new(bytes, 0)).collect()
}

pub(crate) fn poisoned(count: usize, length: usize) -> Vec<Vec<u8>> {
    vec![vec![0xee; length]; count]
}

pub(crate) fn random(rng: &mut fastrand::Rng, count: usize, length: usize) -> Vec<Vec<u8>> {
    let mut blocks = poisoned(count, length);
    blocks.iter_mut().for_each(|block| rng.fill(block));
    blocks
}

pub(crate) fn contents(blocks: &[Block]) -> Vec<Vec<u8>> {
    blocks.iter().map(Block::bytes).collect()
}

pub(crate) enum Call<'a> {
    Create(&'a Codec),
    /// The inputs are the old and the new contents of each of these blocks, in turn.
    Update(&'a Codec, &'a [usize]),
    /// The numbers of the inputs and of the outputs.
    Recover(&'a Codec, &'a [usize], &'a [usize]),
    GaloisMul(&'a Multiplier),
}

#[derive(Clone)]
pub(crate) enum Subject {
    Host(Engine),
    #[cfg(feature = "cuda")]
    Gpu(Gpu),
}

fn numbered<B>(numbers: &[usize], blocks: impl IntoIterator<Item = B>) -> Vec<(usize, B)> {
    numbers.iter().copied().zip(blocks).collect()
}

fn changes<B>(numbers: &[usize], blocks: impl IntoIterator<Item = B>) -> Vec<Change<B>> {
    let mut blocks = blocks.into_iter();
    let mut next = || blocks.next().unwrap();
    numbers.iter().map(|&index| Change { index, old: next(), new: next() }).collect()
}

impl Subject {
    #[cfg(feature = "cuda")]
    pub(crate) fn gpu() -> Result<Self, String> {
        let ordinal = std::env::var("TUTTI_TEST_GPU").map_or(0, |text| text.parse().unwrap());
        match Gpu::open(ordinal) {
            Err(error) if error.kind() == tutti_ec::ErrorKind::Unsupported => Err("no GPU".into()),
            found => Ok(Self::Gpu(found.unwrap())),
        }
    }

    #[cfg(not(feature = "cuda"))]
    pub(crate) fn gpu() -> Result<Self, String> {
        Err("needs the cuda feature".into())
    }

    /// `None` for a GPU.
    pub(crate) fn engine(&self) -> Option<Engine> {
        match self {
            Self::Host(engine) => Some(*engine),
            #[cfg(feature = "cuda")]
            Self::Gpu(_) => None,
        }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        match self {
            Self::Host(engine) => engine.capabilities().unwrap(),
            #[cfg(feature = "cuda")]
            Self::Gpu(gpu) => gpu.capabilities(),
        }
    }

    pub(crate) fn codec(&self, n: usize, k: usize, matrix: Matrix) -> Codec {
        let engine = self.engine().unwrap_or(Engine::Portable);
        Codec::new(n, k, matrix).unwrap().with_engine(engine).unwrap()
    }

    pub(crate) fn multiplier(&self, columns: usize, coefficients: &[u8]) -> Multiplier {
        let matrix = Multiplier::new(coefficients.len() / columns, columns, coefficients).unwrap();
        matrix.with_engine(self.engine().unwrap_or(Engine::Portable)).unwrap()
    }

    /// What a call on aligned blocks makes of `outputs`.
    pub(crate) fn outputs_of(
        &self,
        call: Call,
        inputs: &[Vec<u8>],
        outputs: &[Vec<u8>],
    ) -> Vec<Vec<u8>> {
        let mut outputs = aligned(outputs);
        self.run(call, &aligned(inputs), &mut outputs).unwrap();
        contents(&outputs)
    }

    /// Whether a call on aligned blocks turns poisoned outputs into `expected`.
    pub(crate) fn makes(&self, call: Call, inputs: &[Vec<u8>], expected: &[Vec<u8>]) -> bool {
        self.outputs_of(call, inputs, &poisoned(expected.len(), expected[0].len())) == expected
    }

    pub(crate) fn run(&self, call: Call, inputs: &[Block], outputs: &mut [Block]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Self::Gpu(gpu) = self {
            return run_on_gpu(gpu, call, inputs, outputs);
        }
        match call {
            Call::Create(codec) => codec.create(inputs, outputs),
            Call::Update(codec, numbers) => codec.update(&changes(numbers, inputs), outputs),
            Call::Recover(codec, present, wanted) => {
                codec.recover(&numbered(present, inputs), &mut numbered(wanted, outputs))
            }
            Call::GaloisMul(matrix) => matrix.galois_mul(inputs, outputs),
        }
    }
}

#[cfg(feature = "cuda")]
fn run_on_gpu(gpu: &Gpu, call: Call, inputs: &[Block], outputs: &mut [Block]) -> Result<()> {
    let upload = |blocks: &[Block]| -> Vec<CudaSlice<u8>> {
        let copy = |block: &Block| gpu.stream().clone_htod(&block.storage[block.aligned..]);
        blocks.iter().map(|block| copy(block).unwrap()).collect()
    };
    let range =
        |block: &Block| block.start - block.aligned..block.start - block.aligned + block.length;
    let (read, mut written) = (upload(inputs), upload(outputs));
    let sources: Vec<_> = read.iter().zip(inputs).map(|(all, of)| all.slice(range(of))).collect();
    let mut targets: Vec<_> =
        written.iter_mut().zip(&*outputs).map(|(all, of)| all.slice_mut(range(of))).collect();
    let result = match call {
        Call::Create(codec) => gpu.create(codec, &sources, &mut targets),
        Call::Update(codec, numbers) => gpu.update(codec, &changes(numbers, sources), &mut targets),
        Call::Recover(codec, present, wanted) => {
            gpu.recover(codec, &numbered(present, sources), &mut numbered(wanted, targets))
        }
        Call::GaloisMul(matrix) => gpu.galois_mul(matrix, &sources, &mut targets),
    };
    for (all, block) in written.iter().zip(outputs) {
        gpu.stream().memcpy_dtoh(all, &mut block.storage[block.aligned..]).unwrap();
    }
    gpu.stream().synchronize().unwrap();
    result
}
