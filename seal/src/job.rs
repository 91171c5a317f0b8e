//! Reads and checks a job file: one proof, and the sectors to seal with it.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use serde::Deserialize;
use tutti::{ByteSize, Code, Error, Result};
use tutti_porep::{Proof, sha256};
use tutti_sdk::config::{parse, parse_path};

const FILE_BYTES_MAX: u64 = 4 << 20;
/// The most sectors in a job. A ticket lasts for far fewer.
pub(crate) const SECTORS_MAX: usize = 16384;
/// The provider of a trial's sectors, which is the first one of a local test network.
const TRIAL_ACTOR: u64 = 1000;

pub(crate) struct Job {
    pub(crate) proof: Proof,
    pub(crate) sectors: Vec<Sector>,
}

pub(crate) struct Sector {
    pub(crate) prover_id: [u8; 32],
    pub(crate) sector_id: u64,
    pub(crate) ticket: [u8; 32],
    pub(crate) data: Option<PathBuf>,
}

#[derive(Deserialize)]
struct JobFile {
    proof: Option<String>,
    sector_size: Option<ByteSize>,
    layers: Option<u32>,
    porep_id: Option<String>,
    api_version: Option<String>,
    sectors: Vec<SectorEntry>,
}

#[derive(Deserialize)]
struct SectorEntry {
    prover_id: String,
    sector_id: u64,
    ticket: String,
    data: Option<PathBuf>,
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidArgument.error(message)
}

impl Job {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let place = format!("cannot read the job {}", path.display());
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|it| it.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
        read.map_err(|error| Error::io(&place, &error))?;
        let base = path.parent().filter(|_| path.is_file()).unwrap_or(Path::new(""));
        Self::parse(&bytes, base).map_err(|error| error.context(place))
    }

    /// Relative paths start at `base`.
    fn parse(bytes: &[u8], base: &Path) -> Result<Self> {
        if bytes.len() as u64 > FILE_BYTES_MAX {
            let limit = ByteSize(FILE_BYTES_MAX);
            return Err(invalid(format!("it is larger than {limit}; split it into several jobs")));
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            return Err(invalid("it is not text; save it as UTF-8"));
        }
        let file: JobFile = parse("", &tutti_yaml::read_json(&text)?)?;
        if !(1..=SECTORS_MAX).contains(&file.sectors.len()) {
            let count = file.sectors.len();
            return Err(invalid(format!("sectors: it has {count}; list 1 to {SECTORS_MAX}")));
        }
        let mut seen = HashMap::new();
        let mut check = |(index, entry): (usize, &SectorEntry)| {
            let sector = entry.check(base).map_err(|it| it.context(format!("sectors[{index}]")))?;
            match seen.insert((sector.prover_id, sector.sector_id), index) {
                None => Ok(sector),
                Some(first) => Err(invalid(format!(
                    "sectors[{first}] and sectors[{index}] are both {}; give each its own sector_id",
                    sector.name()
                ))),
            }
        };
        let sectors = file.sectors.iter().enumerate().map(&mut check).collect::<Result<_>>()?;
        Ok(Self { proof: file.proof()?, sectors })
    }

    /// Empty sectors with a made-up ticket.
    pub(crate) fn trial(proof: Proof, sectors: usize) -> Self {
        let (prover_id, ticket) = (prover_id(TRIAL_ACTOR), sha256(&[b"tutti-seal trial"]));
        let sector = |sector_id| Sector { prover_id, sector_id, ticket, data: None };
        Self { proof, sectors: (0..sectors as u64).map(sector).collect() }
    }
}

impl JobFile {
    fn proof(&self) -> Result<Proof> {
        let given = [
            ("sector_size", self.sector_size.is_some()),
            ("layers", self.layers.is_some()),
            ("porep_id", self.porep_id.is_some()),
            ("api_version", self.api_version.is_some()),
        ];
        let first = |is_given| given.iter().find(|key| key.1 == is_given).map_or("", |key| key.0);
        match (&self.proof, self.sector_size, self.layers, &self.porep_id, &self.api_version) {
            (Some(name), None, None, None, None) => {
                name.parse().map_err(|it: Error| it.context("proof"))
            }
            (Some(_), ..) => {
                Err(invalid(format!("`proof` already fixes `{}`; remove one of them", first(true))))
            }
            (None, Some(size), Some(layers), Some(porep_id), Some(version)) => {
                let version = version.parse().map_err(|it: Error| it.context("api_version"))?;
                Proof::new(size.0, layers, hex("porep_id", porep_id, "")?, version)
            }
            (None, ..) => Err(invalid(format!(
                "`{}` is missing; give it, or only a `proof` such as \"StackedDrg32GiBV1_1\"",
                first(false)
            ))),
        }
    }
}

impl SectorEntry {
    fn check(&self, base: &Path) -> Result<Sector> {
        let address = self.prover_id.trim().to_ascii_lowercase();
        let digits = address.strip_prefix("f0").or(address.strip_prefix("t0"));
        // 64 hexadecimal digits can start with `f0` too.
        let actor = digits.filter(|digits| digits.len() <= 20).and_then(|it| it.parse().ok());
        let prover_id = match actor {
            Some(actor) => prover_id(actor),
            None => hex("prover_id", &self.prover_id, ", or an ID address such as f01234")?,
        };
        let path = |path: &PathBuf| match parse_path(path, base) {
            Ok(path) => Ok(base.join(path)),
            Err(cause) => Err(invalid(format!("data: {cause}"))),
        };
        let (ticket, data) = (hex("ticket", &self.ticket, "")?, self.data.as_ref().map(path));
        Ok(Sector { prover_id, sector_id: self.sector_id, ticket, data: data.transpose()? })
    }
}

fn hex(key: &str, text: &str, alternative: &str) -> Result<[u8; 32]> {
    let text = text.trim();
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    let bytes = HEXLOWER_PERMISSIVE.decode(digits.as_bytes()).ok();
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| {
        invalid(format!("{key}: `{text:.80}` is not 32 bytes; write 64 hex digits{alternative}"))
    })
}

/// An actor's number as a varint, padded with zeros.
fn prover_id(actor: u64) -> [u8; 32] {
    let mut id = [0; 32];
    leb128::write::unsigned(&mut &mut id[..], actor).expect("a varint has at most 10 bytes");
    id
}

impl Sector {
    /// The name that Lotus and Curio give its files. A prover id that is no actor's is spelt out.
    pub(crate) fn name(&self) -> String {
        match leb128::read::unsigned(&mut &self.prover_id[..]) {
            Ok(actor) if prover_id(actor) == self.prover_id => {
                format!("s-t0{actor}-{}", self.sector_id)
            }
            _ => format!("s-{}-{}", HEXLOWER.encode(&self.prover_id), self.sector_id),
        }
    }
}
