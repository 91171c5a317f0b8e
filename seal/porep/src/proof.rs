//! The parameters that all the sectors of a batch share.

use std::fmt;
use std::str::FromStr;

use tutti_sdk::config::{ByteSize, suggest};
use tutti_sdk::{Code, Error, Result};

use crate::{NODE_BYTES, Node, TreeShape, sha254};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Each sector size that the reference knows, and how many base trees its trees C and R last have.
const SIZES: [(u64, u64); 10] = [
    (2 * KIB, 1),
    (4 * KIB, 2),
    (16 * KIB, 8),
    (32 * KIB, 16),
    (8 * MIB, 1),
    (16 * MIB, 2),
    (512 * MIB, 1),
    (GIB, 2),
    (32 * GIB, 8),
    (64 * GIB, 16),
];

/// The registered proofs are numbered by family, and within a family by these sizes and layers.
const REGISTERED_SIZES: [(&str, u64, u32); 5] = [
    ("2KiB", 2 * KIB, 2),
    ("8MiB", 8 * MIB, 2),
    ("512MiB", 512 * MIB, 2),
    ("32GiB", 32 * GIB, 11),
    ("64GiB", 64 * GIB, 11),
];

/// Each family's suffixes. Go and Rust spell the last one differently.
const FAMILIES: [(&[&str], ApiVersion); 4] = [
    (&["V1"], ApiVersion::V1_0),
    (&["V1_1"], ApiVersion::V1_1),
    (&["V1_1_Feat_SyntheticPoRep"], ApiVersion::V1_2),
    (&["V1_2_Feat_NiPoRep", "V1_2_Feat_NonInteractivePoRep"], ApiVersion::V1_2),
];

/// The version of the reference's API. Versions 1.1 and 1.2 seal alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiVersion {
    /// 1.0.0, which has another graph.
    V1_0,
    /// 1.1.0.
    V1_1,
    /// 1.2.0.
    V1_2,
}

impl FromStr for ApiVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().trim_start_matches(['v', 'V']) {
            "1.0.0" | "1.0" => Ok(Self::V1_0),
            "1.1.0" | "1.1" => Ok(Self::V1_1),
            "1.2.0" | "1.2" => Ok(Self::V1_2),
            _ => Err(Code::InvalidArgument
                .error(format!("`{text}` is not an API version; write 1.0.0, 1.1.0 or 1.2.0"))),
        }
    }
}

/// A kind of proof of replication. `from_str` takes a registered proof's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    nodes: u64,
    base_trees: u64,
    layers: u32,
    porep_id: [u8; 32],
    api_version: ApiVersion,
}

impl Proof {
    /// Checks that the reference could prove such a sector.
    pub fn new(
        sector_bytes: u64,
        layers: u32,
        porep_id: [u8; 32],
        api_version: ApiVersion,
    ) -> Result<Self> {
        let Some(&(_, base_trees)) = SIZES.iter().find(|(size, _)| *size == sector_bytes) else {
            let known = SIZES.map(|(size, _)| ByteSize(size).to_string()).join(", ");
            return Err(Code::InvalidArgument
                .error(format!("no sector has {sector_bytes} bytes; choose one of {known}")));
        };
        if ![2, 11].contains(&layers) {
            return Err(Code::InvalidArgument.error(format!(
                "no proof has {layers} layers; write 11 for 32 and 64 GiB, and otherwise 2"
            )));
        }
        let nodes = sector_bytes / NODE_BYTES as u64;
        Ok(Self { nodes, base_trees, layers, porep_id, api_version })
    }

    /// Every registered proof, under each of its names.
    fn registered() -> impl Iterator<Item = (String, Self)> {
        let pairs = FAMILIES.iter().flat_map(|family| REGISTERED_SIZES.map(|size| (family, size)));
        pairs.zip(0..).flat_map(|((&(suffixes, version), (size, bytes, layers)), number)| {
            let mut porep_id = [0; 32];
            porep_id[0] = number;
            let proof = Self::new(bytes, layers, porep_id, version).expect("the tables agree");
            suffixes.iter().map(move |suffix| (format!("StackedDrg{size}{suffix}"), proof))
        })
    }

    /// The name of the registered proof that seals exactly like this one.
    pub fn name(&self) -> Option<String> {
        let is_same = |other: &Self| (other.graph_id(), other.layers);
        let found = Self::registered().find(|(_, other)| is_same(other) == is_same(self));
        found.map(|(name, _)| name)
    }

    /// The nodes in a sector, and in each of its layers. It is a power of two.
    pub fn nodes(&self) -> u64 {
        self.nodes
    }

    /// The size of a sealed sector.
    pub fn sector_bytes(&self) -> u64 {
        self.nodes * NODE_BYTES as u64
    }

    /// The layers of labels: 2 or 11.
    pub fn layers(&self) -> u32 {
        self.layers
    }

    pub(crate) fn porep_id(&self) -> &[u8; 32] {
        &self.porep_id
    }

    pub(crate) fn has_legacy_graph(&self) -> bool {
        self.api_version == ApiVersion::V1_0
    }

    /// A digest of everything that the graph depends on.
    pub fn graph_id(&self) -> [u8; 32] {
        sha254(&[&self.porep_id, &self.nodes.to_le_bytes(), &[self.has_legacy_graph().into()]])
    }

    /// The value that makes a sector's labels its own.
    pub fn replica_id(
        &self,
        prover_id: &[u8; 32],
        sector_id: u64,
        ticket: &[u8; 32],
        comm_d: &Node,
    ) -> Node {
        sha254(&[prover_id, &sector_id.to_be_bytes(), ticket, comm_d, &self.porep_id])
    }

    /// The shape of tree D.
    pub fn data_tree(&self) -> TreeShape {
        TreeShape { arity: 2, leaves: self.nodes, base_trees: 1 }
    }

    /// The shape of tree C and of tree R last.
    pub fn poseidon_tree(&self) -> TreeShape {
        TreeShape { arity: 8, leaves: self.nodes / self.base_trees, base_trees: self.base_trees }
    }
}

impl FromStr for Proof {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let wanted = lower.strip_prefix("registeredsealproof_").unwrap_or(&lower);
        let all: Vec<_> = Self::registered().collect();
        let found = all.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|&(_, proof)| proof).ok_or_else(|| {
            let remedy = suggest(wanted, all.iter().map(|(name, _)| name.as_str()));
            Code::InvalidArgument.error(format!("`{text}` is not a registered proof; {remedy}"))
        })
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with {} layers", ByteSize(self.sector_bytes()), self.layers)
    }
}
