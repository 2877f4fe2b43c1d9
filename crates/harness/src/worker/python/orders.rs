//! What the Python worker can be told, and what it answers. `python/lltm/worker/session.py` is the other side.

use std::{collections::BTreeMap, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

use super::exchange::Place;
use crate::{op::Role, report::ClockKind};

/// `FILE.py[:NAME]`.
#[derive(Debug, Clone, Serialize)]
pub struct Entry {
    pub path: String,
    pub name: Option<String>,
}

impl FromStr for Entry {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        Ok(match text.rsplit_once(':').filter(|(_, name)| is_name(name) && !Path::new(text).exists()) {
            Some((path, name)) => Self { path: path.into(), name: Some(name.into()) },
            None => Self { path: text.into(), name: None },
        })
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.path)?;
        self.name.iter().try_for_each(|name| write!(out, ":{name}"))
    }
}

impl Entry {
    /// What results call it.
    pub fn title(&self) -> String {
        let file_name = Path::new(&self.path).file_name().unwrap_or_default().to_string_lossy();
        Self { path: file_name.into(), name: self.name.clone() }.to_string()
    }

    pub(super) fn or_named(&self, name: &str) -> Self {
        Self { path: self.path.clone(), name: self.name.clone().or(Some(name.into())) }
    }
}

#[derive(Serialize)]
pub enum Order<'a> {
    /// Imports PyTorch. It has no answer.
    Import { fallback_packages: Option<&'a Path> },
    /// Runs the files. Answered by [`Loaded`].
    Load {
        reference: Option<Entry>,
        module: Option<Entry>,
        values: &'a [(String, String)],
        takes_sequences: bool,
        is_exported: bool,
        tf32: bool,
        threads: i32,
        seed: u64,
        exchange: &'a Path,
        trace: &'a Path,
        /// Where PyTorch is, for an interpreter that has none.
        fallback_packages: Option<&'a Path>,
    },
    /// Makes the module, once its sizes are known to fit.
    Construct {},
    /// Answered by a [`Sample`] of the reference's inputs.
    Draw { seed: u64 },
    /// Answered by the [`Place`] of each result.
    Call { tensors: Tensors<'a>, holds_streams: bool, seed: u64, hands_back: bool },
    /// Sets the tensors that `Run` times.
    Prepare { tensors: Tensors<'a>, is_direct: bool, has_backward: bool },
    /// Answered by a [`Run`] for each.
    Run { clock: ClockKind, passes: usize, runs: usize },
    /// For an exported model, as are the next two. Answered by the [`Place`] of each example input.
    Examples {},
    /// Sets the inputs that `Steps` times.
    Feed { inputs: &'a [Place], gpu: Option<usize>, channels_last: bool },
    /// Answered by a [`Run`] of four phases for each.
    Steps { runs: usize },
}

#[derive(Serialize)]
pub struct Tensors<'a> {
    pub inputs: &'a [Place],
    pub incoming: &'a [Place],
    pub wanted: &'a [&'a str],
    pub gpu: Option<usize>,
}

#[derive(Deserialize, Default)]
pub struct Loaded {
    /// The reference's module-level whole numbers and tuples of them.
    pub sizes: Vec<(String, Vec<usize>)>,
    /// Of the reference's tensors, as far as they could be counted.
    pub elements: f64,
    /// What `--set` can set, under `reference` and `module`.
    pub names: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
pub struct Sample {
    pub inputs: Vec<SampledInput>,
    pub outputs: Vec<SampledOutput>,
}

#[derive(Deserialize)]
pub struct SampledInput {
    pub place: Place,
    pub role: Role,
    pub is_differentiable: bool,
}

#[derive(Deserialize)]
pub struct SampledOutput {
    pub place: Place,
    pub is_differentiable: bool,
}

/// The seconds of forward, and of backward if there is one. A spoiled reading is none.
pub type Run = Vec<Option<f64>>;
