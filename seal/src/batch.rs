//! Gives a job's sectors their replica ids, and cuts them into batches.

use std::path::Path;
use std::sync::OnceLock;

use tutti::Result;
use tutti_cli_common::batch_plan::stored_sectors;
use tutti_os::parallel;
use tutti_porep::{Node, Proof, data::empty_rows, sha256};

use crate::data::DataFile;
use crate::job::{Job, Sector};
use crate::layers::Layout;
use crate::output::{Commitments, Receipt, data_version};
use crate::progress::Progress;
use crate::threads::cpus;

/// A sector, with what follows from its data.
pub(crate) struct Replica<'a> {
    pub(crate) sector: &'a Sector,
    pub(crate) data_version: [u8; 32],
    pub(crate) comm_d: Node,
    pub(crate) replica_id: Node,
    /// Set once it is known to be sealed.
    pub(crate) commitments: OnceLock<Commitments>,
}

/// Checks every data file, and then reads them, except those that `out` has receipts for.
pub(crate) fn replicas<'a>(
    job: &'a Job,
    out: Option<&Path>,
    progress: &Progress,
) -> Result<Vec<Replica<'a>>> {
    let proof = &job.proof;
    let open = |sector: &Sector| {
        let data = sector.data.as_ref().map(|path| DataFile::open(path, proof));
        data.transpose().map_err(|error| error.context(sector.name()))
    };
    let (mut known, mut files) = (Vec::new(), 0);
    for sector in &job.sectors {
        let receipt = out.map_or(Ok(None), |out| Receipt::read(out, proof, sector))?;
        let version = data_version(sector);
        let current = receipt.filter(|it| version.is_none_or(|version| version == it.data_version));
        if current.is_none()
            && let Some(data) = open(sector)?
        {
            files += 1;
            if data.is_empty() {
                progress.say("warning", &format!("the data of {} is an empty file", sector.name()));
            }
        }
        known.push((receipt, current.map(|it| it.comm_d), version.unwrap_or_default()));
    }
    let phase = progress.phase("reading the data", files * proof.nodes());
    let empty = empty_rows().nth(proof.nodes().ilog2() as usize).expect("the rows never end");
    let replica = |index: usize| {
        let (sector, (receipt, comm_d, data_version)) = (&job.sectors[index], known[index]);
        let compute = || open(sector)?.map_or(Ok(empty), |data| data.comm_d(proof, &phase));
        let comm_d = comm_d.map_or_else(compute, Ok)?;
        let replica_id =
            proof.replica_id(&sector.prover_id, sector.sector_id, &sector.ticket, &comm_d);
        let sealed = receipt.filter(|it| it.comm_d == comm_d).map(|it| it.commitments);
        let commitments = sealed.map(OnceLock::from).unwrap_or_default();
        Ok(Replica { sector, data_version, comm_d, replica_id, commitments })
    };
    parallel::map(job.sectors.len(), cpus(), replica).into_iter().collect()
}

/// Sectors that are labelled together.
pub(crate) struct Batch<'a> {
    /// Its position among the job's batches.
    pub(crate) index: usize,
    pub(crate) replicas: &'a [Replica<'a>],
    pub(crate) layout: Layout,
    /// A digest of all that its labels depend on. Layers with the same one can be resumed.
    pub(crate) fingerprint: [u8; 32],
}

impl<'a> Batch<'a> {
    /// The indices of the sectors that are still to be sealed.
    pub(crate) fn wanted(&self) -> Vec<usize> {
        (0..self.replicas.len())
            .filter(|&at| self.replicas[at].commitments.get().is_none())
            .collect()
    }

    /// As few batches as `sectors_max` allows, of about one size, in the job's order. Sectors that
    /// are already sealed keep their places, so that a second run finds the same batches.
    pub(crate) fn cut(proof: &Proof, replicas: &'a [Replica<'a>], sectors_max: usize) -> Vec<Self> {
        let even = replicas.len().div_ceil(replicas.len().div_ceil(sectors_max));
        let batch = |(index, replicas): (usize, &'a [Replica<'a>])| {
            let ids: Vec<_> = replicas.iter().map(|replica| replica.replica_id).collect();
            let fingerprint =
                sha256(&[&proof.graph_id(), &proof.layers().to_le_bytes(), ids.as_flattened()]);
            Self { index, replicas, layout: Layout::new(proof, replicas.len()), fingerprint }
        };
        replicas.chunks(stored_sectors(even).min(sectors_max)).enumerate().map(batch).collect()
    }
}
