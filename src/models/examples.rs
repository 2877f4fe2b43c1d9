//! The user's example inputs for a model.

use std::path::Path;

use tch::{Kind, Tensor};

use crate::{Error, Result, tensors};

/// In the order of `forward`'s arguments, whose names are asked for only if the keys need them. Floats become f32.
pub fn read(path: &Path, arguments: impl FnOnce() -> Result<Vec<String>>) -> Result<Vec<Tensor>> {
    let mut found = tensors::read(path, |_| true)?;
    let positional: Vec<String> = (0..found.len()).map(|place| format!("arr_{place}")).collect();
    let order = match found.len() {
        0 => return Err(Error::file(path, "it holds no tensor")),
        1 => found.keys().cloned().collect(),
        _ if positional.iter().all(|key| found.contains_key(key)) => positional,
        _ => arguments()?,
    };
    let keys = tensors::listed(found.keys());
    let ordered: Vec<Tensor> = order.iter().map_while(|name| found.remove(name)).collect();
    if !found.is_empty() {
        return Err(Error::file(path, format!("its keys are {keys}, and the model takes {}", tensors::listed(&order))));
    }
    let kind = |tensor: &Tensor| if tensor.is_floating_point() { Kind::Float } else { tensor.kind() };
    ordered.iter().map(|tensor| Ok(tensor.f_to_kind(kind(tensor))?.f_contiguous()?)).collect()
}

/// The first tensor's.
pub fn shape(examples: &[Tensor]) -> Result<Vec<i64>> {
    let shape = examples.first().map(Tensor::size).filter(|shape| matches!(shape[..], [(1..), ..]));
    shape.ok_or_else(|| Error::Invalid("the model's first input needs a batch axis with at least one row".into()))
}

/// Each tensor that has as many rows as the first, with its rows repeated or cut to `batch`.
pub fn with_batch(examples: Vec<Tensor>, batch: i64) -> Result<Vec<Tensor>> {
    let rows = shape(&examples)?[0];
    let chosen = Tensor::f_arange(batch, (Kind::Int64, examples[0].device()))?.f_remainder(rows)?;
    let resized = |tensor: Tensor| {
        if tensor.size().first() == Some(&rows) { Ok(tensor.f_index_select(0, &chosen)?) } else { Ok(tensor) }
    };
    examples.into_iter().map(resized).collect()
}
