//! The flags that choose an erasure code, for `ec` and `bench ec`.

use tutti::{Code, Error};
use tutti_ec::{Codec, ErrorKind, Matrix};

use crate::failure::{CommandResult, Failure};

pub(crate) fn codec_error(error: tutti_ec::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::Unsupported => Code::Unsupported,
        ErrorKind::TooManyMissing => Code::DataLoss,
        ErrorKind::Device => Code::DeviceError,
        _ => Code::InvalidArgument,
    };
    code.error(error.to_string())
}

#[derive(clap::Args, serde::Serialize)]
pub(crate) struct CodecArgs {
    /// The number of data blocks
    #[arg(short = 'n', long, value_name = "N", required = true)]
    pub(crate) data_blocks: usize,
    /// The number of parity blocks, which is how many blocks may be lost
    #[arg(short = 'k', long, value_name = "K", required = true)]
    pub(crate) parity_blocks: usize,
    /// cauchy, vandermonde, or K rows of N hexadecimal bytes, such as 010101,010204
    #[arg(long, default_value = "cauchy")]
    matrix: String,
}

impl CodecArgs {
    pub(crate) fn codec(&self) -> CommandResult<Codec> {
        let raw;
        let matrix = match self.matrix.trim().to_lowercase().as_str() {
            "cauchy" => Matrix::Cauchy,
            "vandermonde" => Matrix::Vandermonde,
            rows => {
                raw = self.parse_rows(rows).ok_or_else(|| {
                    Failure::Usage(format!(
                        "cannot use --matrix `{}`; write cauchy, vandermonde, or {} rows of {} \
                         two-digit hexadecimal bytes with commas between the rows",
                        self.matrix, self.parity_blocks, self.data_blocks
                    ))
                })?;
                Matrix::Raw(&raw)
            }
        };
        Codec::new(self.data_blocks, self.parity_blocks, matrix)
            .map_err(|error| Failure::Usage(error.to_string()))
    }

    fn parse_rows(&self, text: &str) -> Option<Vec<u8>> {
        let mut coefficients = Vec::new();
        for (number, row) in (1..).zip(text.split(',')) {
            for pair in row.split_whitespace().flat_map(|word| word.as_bytes().chunks(2)) {
                let digit = |at| char::from(*pair.get(at)?).to_digit(16);
                coefficients.push((digit(0)? * 16 + digit(1)?) as u8);
            }
            if Some(coefficients.len()) != self.data_blocks.checked_mul(number) {
                return None;
            }
        }
        Some(coefficients)
    }
}
