//! What a search orders of its worker, and what that answers.

use serde::{Deserialize, Serialize};

use super::{Estimated, Fault, Key, Pass};
use crate::{gpu::virtual_gpu::Counters, op::Settings, report::ClockKind};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Prepare the reference for the shape at this place in the command's list. Answered by [`Opened`].
    Open(usize),
    /// Answered by a [`Verdict`].
    Run(Job),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// Each is checked, and then all are timed in turns. The default has no settings.
    pub settings: Vec<Settings>,
    pub pass: Pass,
    pub effort: Effort,
    pub clock: ClockKind,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Effort {
    /// All that a winner must pass, and no timing.
    Confirm,
    /// The emulator's counters.
    Count,
    /// A short look, cut shorter if the last is not `cutoff` times as fast as the first.
    Screen {
        cutoff: Option<f64>,
    },
    Final {
        seconds: f64,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub key: Key,
    pub architecture: Option<u32>,
}

/// The error is a candidate's failure, as against one that ends the search.
pub type Verdict = Result<Measured, (Fault, String)>;

#[derive(Default, Serialize, Deserialize)]
pub struct Measured {
    /// For each of the job's settings, the pass's seconds in the order taken.
    pub samples: Vec<Vec<f64>>,
    pub stopped_early: bool,
    pub counters: Option<Counters>,
    pub estimate: Option<Estimated>,
}
