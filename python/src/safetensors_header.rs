//! Parses and checks the header of a safetensors file with that format's own library.

use pyo3::prelude::*;
use safetensors::tensor::Metadata;

use crate::convert::invalid;

/// A tensor's name, dtype and shape, and the offset of its bytes from the end of the header.
type Tensor = (String, String, Vec<usize>, usize);

/// Lists the tensors in `header` in file order. `data_bytes` is the size of the rest of the file.
#[pyfunction]
pub(crate) fn parse_safetensors_header(
    py: Python<'_>,
    header: &[u8],
    data_bytes: usize,
) -> PyResult<Vec<Tensor>> {
    let parsed = py.detach(|| serde_json::from_slice::<Metadata>(header));
    let metadata =
        parsed.map_err(|error| invalid(py, format!("its header is malformed: {error}")))?;
    if metadata.data_len() != data_bytes {
        let described = metadata.data_len();
        let message = format!("its header describes {described} bytes, and it has {data_bytes}");
        return Err(invalid(py, message));
    }
    let tensors = metadata.offset_keys().into_iter().filter_map(|name| {
        let info = metadata.info(&name)?;
        Some((name, info.dtype.to_string(), info.shape.clone(), info.data_offsets.0))
    });
    Ok(tensors.collect())
}
