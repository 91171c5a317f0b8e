//! `tutti ec`: erasure coding of plain files, one for each block. `Ec::run` has all the steps.

mod checksums;
pub(super) mod codec;
mod files;

use std::io::Write;
use std::path::{Path, PathBuf};

use tutti::{Code, Result};
use tutti_ec::Codec;

use crate::atomic_file::{self, AtomicFile};
use crate::failure::{CommandResult, Failure, cannot_write};
use crate::{args, interrupt, output};
use checksums::{Checksums, StoredChecksums, looks_like_data};
use codec::{CodecArgs, codec_error};
use files::Input;

/// The total size of the buffers. Files are processed a piece at a time to stay within it.
const BUFFER_BYTES: usize = 8 << 20;

#[derive(clap::Subcommand)]
pub(crate) enum Ec {
    /// Compute the last K files, the parity, from the first N
    Encode(StripeArgs),
    /// Rebuild the missing files from the others, and verify those
    Recover(StripeArgs),
}

#[derive(clap::Args)]
pub(crate) struct StripeArgs {
    #[command(flatten)]
    codec_args: CodecArgs,
    /// N data files and then K parity files, all of one size and always in the same order
    #[arg(required = true, value_name = "FILE", value_parser = args::file())]
    files: Vec<PathBuf>,
}

impl Ec {
    pub(crate) fn run(self) -> CommandResult {
        let (Self::Encode(stripe) | Self::Recover(stripe)) = &self;
        let (codec, paths) = (stripe.codec_args.codec()?, &stripe.files);
        let (n, k) = (codec.data_blocks(), codec.parity_blocks());
        if paths.len() != n + k {
            return Err(Failure::Usage(format!(
                "{n}+{k} takes {} files, and {} were given; name the data files and then the \
                 parity files, missing ones too",
                n + k,
                paths.len()
            )));
        }
        let exists = files::find_existing(paths)?;
        let recovering = matches!(self, Self::Recover(_));
        let (read, written): (Vec<_>, Vec<_>) =
            (0..n + k).partition(|&index| if recovering { exists[index] } else { index < n });
        let output_paths: Vec<&Path> = written.iter().map(|&index| &*paths[index]).collect();
        if written.len() > k {
            return Err(Failure::Error(Code::DataLoss.error(format!(
                "{} are missing, and {n}+{k} survives the loss of {k}; bring back {} of them",
                files::join_paths(&output_paths),
                written.len() - k
            ))));
        }
        let inputs = read.iter().map(|&index| Input::open(index, &paths[index]));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let remedy = match recovering {
            true => "move the damaged one away, and it is recovered too",
            false => "pad them to one size, as `truncate -s` does",
        };
        let length = files::common_length(&inputs, remedy)?;
        if let Some(path) = output_paths.iter().find(|path| looks_like_data(path, length)) {
            return Err(Failure::Error(Code::AlreadyExists.error(format!(
                "{} would be overwritten, but looks like a data file; check -n and -k, or remove it",
                path.display()
            ))));
        }
        let parity = inputs.iter().filter(|input| input.index >= n);
        let stored = parity.filter_map(|input| StoredChecksums::read(input, n + k).transpose());
        let stored = stored.collect::<Result<Vec<_>>>()?;

        interrupt::defer()?;
        let outputs = files::create_outputs(&output_paths, files::common_mode(&inputs))?;
        let indexed: Vec<_> = written.into_iter().zip(&outputs).collect();
        let (checksums, agree) = compute_blocks(&codec, &inputs, &indexed, length)?;
        inputs.iter().try_for_each(Input::check_unchanged)?;
        stored.iter().try_for_each(|stored| stored.check(&checksums, &inputs))?;
        if !agree {
            return Err(Failure::Error(Code::DataLoss.error(
                "the files disagree with their parity, so nothing was written; give the order, -n, \
                 -k and --matrix that encoded them, or move a damaged file away",
            )));
        }
        if stored.is_empty() && inputs.len() == n && read[n - 1] >= n {
            tracing::warn!(
                "the result is unchecked: no file is spare, and the parity files have no checksums"
            );
        }
        indexed.iter().filter(|(index, _)| *index >= n).for_each(|(_, to)| checksums.attach(to));
        atomic_file::commit(outputs)?;
        if recovering && output_paths.is_empty() {
            output::print("no file is missing, and all agree\n")?;
        }
        for path in output_paths.iter().filter(|_| recovering) {
            output::print(&format!("recovered {}\n", output::escape(&path.to_string_lossy())))?;
        }
        Ok(())
    }
}

/// Computes all other blocks from the first N inputs, and writes those in `outputs`. Returns every
/// file's checksum, and whether the remaining inputs match what was computed for them.
fn compute_blocks(
    codec: &Codec,
    inputs: &[Input],
    outputs: &[(usize, &AtomicFile)],
    length: u64,
) -> Result<(Checksums, bool)> {
    let blocks = inputs.len() + outputs.len();
    let (sources, spares) = inputs.split_at(codec.data_blocks());
    let piece_bytes = 1 << (BUFFER_BYTES / (blocks + 1)).ilog2();
    let mut present: Vec<_> = sources.iter().map(|input| (input.index, Vec::new())).collect();
    let others = spares.iter().map(|input| input.index).chain(outputs.iter().map(|to| to.0));
    let mut wanted: Vec<_> = others.map(|index| (index, Vec::new())).collect();
    let (mut checksums, mut agree, mut on_disk) = (Checksums::new(blocks), true, Vec::new());
    let progress = output::byte_progress(Some(length * sources.len() as u64));
    for offset in (0..length).step_by(piece_bytes) {
        interrupt::check()?;
        let bytes = (length - offset).min(piece_bytes as u64) as usize;
        let pieces = present.iter_mut().chain(&mut wanted).map(|(_, piece)| piece);
        pieces.chain([&mut on_disk]).for_each(|piece| piece.resize(bytes, 0));
        for (input, (_, piece)) in sources.iter().zip(&mut present) {
            input.read(piece)?;
            checksums.add(input.index, piece);
        }
        codec.recover(&present, &mut wanted).map_err(codec_error)?;
        for (input, (_, piece)) in spares.iter().zip(&wanted) {
            input.read(&mut on_disk)?;
            checksums.add(input.index, &on_disk);
            agree &= on_disk == *piece;
        }
        for ((_, output), (index, piece)) in outputs.iter().zip(&wanted[spares.len()..]) {
            output.partial.as_file().write_all(piece).map_err(|e| cannot_write(output.path, e))?;
            checksums.add(*index, piece);
        }
        progress.inc((bytes * sources.len()) as u64);
    }
    Ok((checksums, agree))
}
