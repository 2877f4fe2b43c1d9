//! What the Python worker can be told, and what it answers. `python/lltm/worker/session.py` is the other side.

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::exchange::Place;
use crate::{
    op::{Conditions, Feed, Input, StreamTest},
    report::ClockKind,
};

/// Module-level names, each with the Python literal that replaces its value.
pub type Values = Vec<(String, String)>;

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
        is_inference: bool,
        is_peer: bool,
        has_gpu: bool,
        /// PyTorch's products run on the CPU, for a card that has TF32.
        emulates_tf32: bool,
        is_exported: bool,
        tf32: bool,
        threads: i32,
        seed: u64,
        exchange: &'a Path,
        trace: &'a Path,
        /// Where PyTorch is, for an interpreter that has none.
        fallback_packages: Option<&'a Path>,
    },
    /// Counts the reference's tensors. With `may_shrink`, it first makes its sizes smaller if they are more than
    /// `most_elements`, or would take long. Answered by [`Fitted`].
    Fit { may_shrink: bool, most_elements: f64, is_emulated: bool },
    /// Makes the module, once its sizes are known to fit.
    Construct {},
    /// Answered by a [`Description`] of the reference.
    Describe { seed: u64 },
    /// Answered by lists of [`Values`] for the reference's sizes.
    Ragged {},
    /// Answered by a [`Sample`] of the reference's inputs.
    Draw { seed: u64, conditions: &'a Conditions },
    /// Answered by [`Called`]. With `rounding`, results are stored as a card's kernels store them in that dtype.
    Call {
        tensors: Tensors<'a>,
        streams: Option<StreamTest>,
        is_interleaved: bool,
        rounding: Option<&'a str>,
        hands_back: bool,
    },
    /// Sets the tensors for `Count`.
    Place { tensors: Tensors<'a> },
    /// Makes both passes and no copy of a result, so that a profile holds the module's work alone. Answered as
    /// [`Called::no_backward`].
    Count {},
    /// Sets the tensors that `Run` times.
    Prepare { tensors: Tensors<'a>, sets: &'a [Vec<Place>], scaled: &'a [&'a str], is_direct: bool },
    /// Answered by [`Ran`].
    Run { clock: ClockKind, passes: usize, feeds: &'a [Feed] },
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
    pub conditions: &'a Conditions,
}

/// The reference's module-level whole numbers and tuples of them.
pub type Sizes = Vec<(String, Vec<usize>)>;

#[derive(Deserialize, Default)]
pub struct Loaded {
    pub sizes: Sizes,
    /// Of the reference's tensors, as far as they could be counted. `Fit` finds it.
    #[serde(skip)]
    pub elements: f64,
    /// What `--set` can set, under `reference` and `module`.
    pub names: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
pub struct Fitted {
    pub shrunk: Values,
    pub sizes: Sizes,
    pub elements: f64,
}

#[derive(Deserialize)]
pub struct Description {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
    pub differentiable_outputs: Vec<String>,
    pub randomness: Randomness,
    pub breaks_ties_freely: bool,
}

/// When two runs of the reference give different answers.
#[derive(Deserialize, Clone, Copy, PartialEq)]
pub enum Randomness {
    Never,
    InTraining,
    Always,
}

#[derive(Deserialize)]
pub struct Sample {
    pub inputs: Vec<Place>,
    pub outputs: Vec<Place>,
    pub sizes: Sizes,
}

#[derive(Deserialize)]
pub struct Called {
    pub results: Vec<Place>,
    /// Why it has given no gradients, though some were wanted.
    pub no_backward: Option<String>,
}

#[derive(Deserialize)]
pub struct Ran {
    pub runs: VecDeque<Run>,
    /// Results that are to be judged, each with the set that it is for.
    pub kept: Vec<(usize, Vec<Place>)>,
}

/// The seconds of forward, and of backward if there is one. A spoiled reading is none.
pub type Run = Vec<Option<f64>>;
