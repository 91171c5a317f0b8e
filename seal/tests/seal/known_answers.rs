//! The vectors on each engine, device and batch size, and the parts that they are made from.

use std::fs;

use tutti::Code;
use tutti_porep::{
    Engine, Graph, LANES_MAX, Labeller, Node, PARENTS, Poseidon, Preimages, Step, label_one,
    without_spare_bits,
};

use crate::sandbox::Sandbox;
use crate::skip;
use crate::vectors::{ALL, Vector, bytes, digest};

const ENGINES: [Engine; 3] = [Engine::Portable, Engine::ShaNi, Engine::Avx512];

#[derive(Clone, Copy)]
pub(crate) struct Case {
    engine: Engine,
    is_on_gpu: bool,
    batch: usize,
}

pub(crate) fn cases() -> impl Iterator<Item = (String, Case)> {
    let pairs = ENGINES.into_iter().flat_map(|it| [(it, "cpu"), (it, "gpu")]);
    pairs.flat_map(|(engine, device)| {
        [1, 5, 128].map(|batch| {
            let name = format!("known_answers::{engine}_{device}_batch_{batch}");
            (name, Case { engine, is_on_gpu: device == "gpu", batch })
        })
    })
}

fn gpu(layers: u32) -> Poseidon {
    match Poseidon::on_gpu(0, layers) {
        Err(error) if error.code() == Code::NotFound => skip("needs a GPU"),
        opened => opened.unwrap(),
    }
}

impl Case {
    pub(crate) fn run(self) {
        let Self { engine, is_on_gpu, batch } = self;
        if Labeller::fastest(1, Some(engine)).is_err_and(|it| it.code() == Code::Unsupported) {
            skip(format!("needs a processor with {engine}"));
        }
        let device = if is_on_gpu { (gpu(2), "--gpu 0").1 } else { "--no-gpu" };
        // Poseidon takes most of the time, and is the same on every engine.
        let bytes_max = match (batch, engine) {
            _ if std::env::var_os("TUTTI_TEST_SEAL_ALL").is_some() => u64::MAX,
            (128, _) => 2 << 10,
            (5, _) | (_, Engine::Portable) => 32 << 10,
            _ => 4 << 10,
        };
        let vectors = ALL["batches"].as_array().unwrap().iter().map(Vector);
        for (index, vector) in
            vectors.filter(|it| it.proof().sector_bytes() <= bytes_max).enumerate()
        {
            let sandbox = Sandbox::new();
            sandbox.write_job(&vector.job(&sandbox, batch));
            // A cache of an eighth of a layer sends most parents to the drives.
            let small = vector.proof().sector_bytes() * batch as u64 / 8;
            let cache = if (index + batch) % 3 == 0 { 1 << 30 } else { small };
            let flags = format!("--engine {engine} {device} --batch {batch} --cache {cache}");
            vector.check(&sandbox.seal(&flags));
        }
    }
}

pub(crate) fn graphs_have_the_references_parents() {
    for vector in ["batches", "large_graphs"].iter().flat_map(|key| ALL[key].as_array().unwrap()) {
        let (proof, known) = (Vector(vector).proof(), &vector["graph"]);
        let graph = Graph::new(&proof);
        for (node, parents) in known["parents"].as_object().unwrap() {
            assert_eq!(
                serde_json::json!(graph.parents(node.parse().unwrap())),
                *parents,
                "{proof}"
            );
        }
        if let Some(expected) = known["parents_sha256"].as_str() {
            let all = (0..proof.nodes() as u32).flat_map(|node| graph.parents(node));
            assert_eq!(digest(&all.flat_map(u32::to_le_bytes).collect::<Vec<_>>()), expected);
        }
    }
}

fn random_nodes(random: &mut fastrand::Rng, count: usize) -> Vec<Node> {
    (0..count).map(|_| std::array::from_fn(|_| random.u8(..))).collect()
}

pub(crate) fn every_kernel_agrees_with_plain_sha256() {
    let mut random = fastrand::Rng::with_seed(20);
    for (engine, sectors) in
        ENGINES.into_iter().flat_map(|it| [1, 2, 3, 4, 8, 16, 21].map(|n| (it, n)))
    {
        let mut labeller = match Labeller::fastest(sectors, Some(engine)) {
            Err(error) if error.code() == Code::Unsupported => continue,
            found => found.unwrap(),
        };
        for used in [0, 6, PARENTS] {
            // The spare bits are random, as they are in pages from the drives.
            let inputs = [(); 1 + PARENTS].map(|()| random_nodes(&mut random, sectors + LANES_MAX));
            let parents: Vec<_> = inputs[1..=used].iter().map(Vec::as_slice).collect();
            let (layer, node, mut labels) =
                (random.u32(1..12), random.u64(..1 << 31), vec![[0; 32]; sectors]);
            let step = Step {
                replica_ids: &inputs[0],
                layer,
                node,
                parents: &parents,
                upcoming: &parents,
            };
            labeller.label(&step, &mut labels);
            for (sector, label) in labels.into_iter().enumerate() {
                let own: Vec<_> = inputs.iter().map(|it| without_spare_bits(it[sector])).collect();
                assert_eq!(
                    label,
                    label_one(&own[0], layer, node, &own[1..=used]),
                    "{engine} {sector}"
                );
            }
        }
    }
}

pub(crate) fn the_gpu_agrees_with_the_cpu_on_extreme_inputs() {
    let largest = bytes(&"00000000fffffffffe5bfeff02a4bd5305d8a10908d83933487d9d2953a7ed73".into());
    let (mut random, all_ones) = (fastrand::Rng::with_seed(20), without_spare_bits([0xff; 32]));
    for layers in [2, 11] {
        let mut hasher = gpu(layers as u32).hasher(1).unwrap();
        let mut nodes = random_nodes(&mut random, 88 * 101);
        for (index, node) in nodes.iter_mut().enumerate() {
            let choices = [[0; 32], largest, all_ones, without_spare_bits(*node)];
            *node = choices[if index < 3 * 88 { index / 88 } else { random.usize(..4) }];
        }
        let columns = Preimages::columns(&nodes, layers);
        for preimages in
            [columns, Preimages::siblings(&nodes, 8), Preimages::siblings(&nodes, layers)]
        {
            let mut hashes = vec![[0; 32]; preimages.hashes()];
            hasher.hash(preimages, &mut hashes).unwrap();
            assert!(hashes.iter().enumerate().all(|(index, hash)| *hash == preimages.hash(index)));
        }
    }
}

pub(crate) fn t_aux_and_cids_are_the_references() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("2KiB"));
    sandbox.write_job(&vector.job(&sandbox, 1));
    let sector = &sandbox.seal("")[0];
    assert_eq!(sector["name"], "s-t03911168-836740");
    let empty = "baga6ea4seaqpy7usqklokfx2vxuynmupslkeutzexe2uqurdg5vhtebhxqmpqmy";
    assert_eq!(sector["unsealed_cid"], empty);
    assert!(sector["sealed_cid"].as_str().unwrap().starts_with("bagboea4b5abc"));

    let cache = sector["cache"].as_str().unwrap();
    let number = |value: usize| value.to_le_bytes().to_vec();
    let text = |text: &str| [number(text.len()), text.into()].concat();
    let record =
        |(id, nodes, discarded)| [text(cache), text(id), vec![1], number(nodes), number(discarded)];
    let records = [
        ("layer-1", 64, 0),
        ("layer-2", 64, 0),
        ("tree-d", 127, 0),
        ("tree-r-last", 73, 1),
        ("tree-c", 73, 0),
    ];
    let expected = [number(2), records.map(record).concat().concat()].concat();
    assert_eq!(fs::read(format!("{cache}/t_aux")).unwrap(), expected);
}

pub(crate) fn workers_and_coordinators_in_any_number_agree() {
    let vector = Vector::named("4KiB");
    for (sectors, flags) in [
        (5, "--threads 5"),
        (19, "--threads 3 --coordinators 3"),
        (40, "--threads 1 --coordinators 2"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write_job(&vector.job(&sandbox, sectors));
        vector.check(&sandbox.seal(&format!("{flags} --cache 1")));
    }
}
