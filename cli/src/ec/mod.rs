//! `ec`: erasure coding of plain files, one for each block.

mod files;
mod record;
mod shape;

use std::path::PathBuf;

use tutti::{Code, Error, Result};
use tutti_ec::{Codec, ErrorKind};

use crate::failure::{Failure, Outcome};
use crate::paths;
use crate::{interrupt, output};
use files::{Input, Output};
use record::{Checksums, Record};
pub(crate) use shape::Shape;

/// For the pieces of all the blocks together.
const BUFFER_BYTES: usize = 8 << 20;

#[derive(clap::Subcommand)]
pub(crate) enum Ec {
    /// Read the first N files and write the last K, their parity
    Encode(Stripe),
    /// Write the files that are missing from the others, and check those
    Recover(Stripe),
}

#[derive(clap::Args)]
pub(crate) struct Stripe {
    #[command(flatten)]
    shape: Shape,
    /// N data files and then K parity files, all of one size and always in the same order
    #[arg(required = true, value_name = "FILE", value_parser = paths::file())]
    files: Vec<PathBuf>,
}

pub(crate) fn error(error: tutti_ec::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::Unsupported => Code::Unsupported,
        ErrorKind::TooManyMissing => Code::DataLoss,
        ErrorKind::Device => Code::DeviceError,
        _ => Code::InvalidArgument,
    };
    code.error(error.to_string())
}

impl Ec {
    pub(crate) fn run(self) -> Outcome {
        let (Self::Encode(stripe) | Self::Recover(stripe)) = &self;
        let (codec, paths) = (stripe.shape.codec()?, &stripe.files);
        let (n, k) = (codec.data_blocks(), codec.parity_blocks());
        if paths.len() != n + k {
            return Err(Failure::Usage(format!(
                "{n}+{k} takes {} files, and {} were given; name the data files and then the \
                 parity files, missing ones too",
                n + k,
                paths.len()
            )));
        }
        let exist = files::survey(paths)?;
        let recovering = matches!(self, Self::Recover(_));
        let (read, written): (Vec<_>, Vec<_>) =
            (0..n + k).partition(|&index| if recovering { exist[index] } else { index < n });
        if written.len() > k {
            return Err(Failure::Error(Code::DataLoss.error(format!(
                "{} are missing, and {n}+{k} survives the loss of {k}; bring back {} of them",
                files::names(written.iter().map(|&index| &paths[index])),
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
        if let Some(&index) =
            written.iter().find(|&&at| record::looks_like_data(&paths[at], length))
        {
            return Err(Failure::Error(Code::AlreadyExists.error(format!(
                "{} would be overwritten, but looks like a data file; check -n and -k, or remove it",
                paths[index].display()
            ))));
        }
        let parity = inputs.iter().filter(|input| input.index >= n);
        let records = parity.filter_map(|input| Record::read(input, n + k).transpose());
        let records = records.collect::<Result<Vec<_>>>()?;

        interrupt::defer()?;
        let (mut outputs, mode) = (Vec::new(), files::common_mode(&inputs));
        written
            .iter()
            .try_for_each(|&index| Output::add(&mut outputs, index, &paths[index], mode))?;
        let (checksums, agree) = code(&codec, &inputs, &outputs, length)?;
        inputs.iter().try_for_each(Input::check_unchanged)?;
        records.iter().try_for_each(|record| record.check(&checksums, &inputs))?;
        if !agree {
            return Err(Failure::Error(Code::DataLoss.error(
                "the files disagree with their parity, so nothing was written; give the order, -n, \
                 -k and --matrix that encoded them, or move a damaged file away",
            )));
        }
        if records.is_empty() && inputs.len() == n && read[n - 1] >= n {
            tracing::warn!(
                "the result is unchecked: no file is spare, and the parity files have no checksums"
            );
        }
        outputs.iter().filter(|output| output.index >= n).for_each(|to| checksums.attach(to));
        files::commit(outputs)?;
        if recovering {
            let line = |&at: &usize| {
                format!("recovered {}\n", output::escape(&paths[at].to_string_lossy()))
            };
            let lines: String = written.iter().map(line).collect();
            output::print(if lines.is_empty() {
                "no file is missing, and all agree\n"
            } else {
                &lines
            })?;
        }
        Ok(())
    }
}

/// Computes every other block from the first N inputs, a piece at a time. Gives the checksums of
/// the files, and whether the remaining inputs are as computed.
fn code(
    codec: &Codec,
    inputs: &[Input],
    outputs: &[Output],
    length: u64,
) -> Result<(Checksums, bool)> {
    let blocks = inputs.len() + outputs.len();
    let (sources, spares) = inputs.split_at(codec.data_blocks());
    let piece_bytes = 1 << (BUFFER_BYTES / (blocks + 1)).ilog2();
    let mut present: Vec<_> = sources.iter().map(|input| (input.index, Vec::new())).collect();
    let others = spares.iter().map(|input| input.index).chain(outputs.iter().map(|to| to.index));
    let mut wanted: Vec<_> = others.map(|index| (index, Vec::new())).collect();
    let (mut checksums, mut agree, mut stored) = (Checksums::new(blocks), true, Vec::new());
    let progress = output::byte_progress(Some(length * sources.len() as u64));
    for offset in (0..length).step_by(piece_bytes) {
        interrupt::check()?;
        let bytes = (length - offset).min(piece_bytes as u64) as usize;
        let pieces = present.iter_mut().chain(&mut wanted).map(|(_, piece)| piece);
        pieces.chain([&mut stored]).for_each(|piece| piece.resize(bytes, 0));
        for (input, (_, piece)) in sources.iter().zip(&mut present) {
            input.read(piece)?;
            checksums.add(input.index, piece);
        }
        codec.recover(&present, &mut wanted).map_err(error)?;
        for (input, (_, piece)) in spares.iter().zip(&wanted) {
            input.read(&mut stored)?;
            checksums.add(input.index, &stored);
            agree &= stored == *piece;
        }
        for (output, (_, piece)) in outputs.iter().zip(&wanted[spares.len()..]) {
            output.write(piece)?;
            checksums.add(output.index, piece);
        }
        progress.inc((bytes * sources.len()) as u64);
    }
    Ok((checksums, agree))
}
