//! `models`, `mlp` and `eval MODEL`.

mod command;
mod mlp;
mod networks;
mod survival;
mod torchscript;
mod torchvision;

use std::path::Path;

use lltm::unstable::report::{Record, json};
use tch::Tensor;

/// The records of a `--json` file.
fn saved_records(path: &Path) -> Vec<Record> {
    json::read(path).unwrap().records
}

/// The largest difference, as a share of the largest expected value. NaN if either has a NaN.
fn relative_error(found: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(found.size(), expected.size());
    (found - expected).abs().max().double_value(&[]) / expected.abs().max().double_value(&[])
}
