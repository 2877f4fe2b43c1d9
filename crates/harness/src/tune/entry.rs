//! What a line of the log says. Settings are `NAME=VALUE,...` as `--config` takes them, without the defaults.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    gpu::virtual_gpu::{Card, Counters, Limiter, Profile},
    report::profile::estimates,
};

/// Results carry over only where all of this is the same.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub device: String,
    /// `cpp`, `cuda`, or the name of the user's kernel file.
    pub name: String,
    pub source: String,
    pub compiler: String,
    /// For `cpp` only.
    pub threads: Option<usize>,
    pub dtype: String,
    /// `BxFxS`.
    pub shape: String,
    pub steps: Option<usize>,
    /// Absent on the emulator and on the virtual GPU, where no time is kept.
    pub clock: Option<String>,
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let steps = self.steps.map(|steps| format!(" over {steps} steps")).unwrap_or_default();
        write!(out, "{} at {}{steps} {} on {}", self.name, self.shape, self.dtype, self.device)?;
        self.threads.map_or(Ok(()), |count| write!(out, ", {count} thread{}", if count == 1 { "" } else { "s" }))?;
        self.clock.as_ref().map_or(Ok(()), |clock| write!(out, ", {clock} clock"))
    }
}

/// The time that a search minimises.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pass {
    Forward,
    Backward,
    /// Their sum, where a parameter affects both.
    Both,
}

impl Pass {
    pub fn of(parameter: &str) -> Self {
        match parameter.split_once('_') {
            Some(("FORWARD", _)) => Self::Forward,
            Some(("BACKWARD", _)) => Self::Backward,
            _ => Self::Both,
        }
    }

    pub fn includes(self, other: Self) -> bool {
        self == other || self == Self::Both
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Both => "forward + backward",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub key: Key,
    pub pass: Pass,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Event {
    /// The yardstick, which every shard has.
    Default(Tried),
    Candidate(Tried),
    /// The best few and the default, measured again in turns. Fastest first.
    Final {
        finalists: Vec<Finalist>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tried {
    pub settings: String,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub resources: Option<Resources>,
    /// The pass's, on the emulator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counters>,
    /// The pass's, on the emulator with a card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimated>,
}

/// A time that was not measured.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Estimated {
    pub card: Card,
    pub estimated_seconds: f64,
    /// That of the longest kernel.
    pub limiter: Limiter,
}

impl Estimated {
    pub fn of(profile: &Profile) -> Option<Self> {
        let limiter = estimates::by_time(profile).first()?.1.limiter;
        Some(Self { card: profile.card?, estimated_seconds: profile.estimated_seconds(), limiter })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "kebab-case")]
pub enum Outcome {
    Timed {
        /// The pass's median.
        seconds: f64,
        /// Over the default, which ran in turns with it. Absent if the default fails.
        speed_up: Option<f64>,
        runs: usize,
        /// It was clearly slower than the best so far.
        stopped_early: bool,
    },
    /// Right on the emulator.
    Verified,
    Failed {
        fault: Fault,
        cause: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    Wrong,
    Crash,
    Hang,
    Compile,
    /// It cannot launch, so it never ran.
    Dropped,
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::Wrong => "wrong",
            Self::Crash => "crashed",
            Self::Hang => "hung",
            Self::Compile => "not compiled",
            Self::Dropped => "dropped",
        }
    }

    pub fn because(self, cause: impl ToString) -> Outcome {
        Outcome::Failed { fault: self, cause: cause.to_string() }
    }
}

/// The worst of each over the pass's kernels.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub registers: u64,
    pub shared_bytes: u64,
    pub spill_bytes: u64,
    /// From 0 to 1.
    pub occupancy: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finalist {
    pub settings: String,
    pub seconds: f64,
    /// Over the default. Absent if the default fails.
    pub speed_up: Option<f64>,
    /// The speed-up's 95% interval.
    pub interval: Option<[f64; 2]>,
    /// It is the fastest, or cannot be told from the fastest.
    pub leads: bool,
    /// These are the settings to use.
    pub chosen: bool,
}

impl Event {
    /// What is left of it with no time and no rank.
    pub fn without_times(&self) -> Option<Self> {
        match self {
            Self::Default(tried) => Some(Self::Default(tried.without_times())),
            Self::Candidate(tried) => Some(Self::Candidate(tried.without_times())),
            Self::Final { .. } => None,
        }
    }
}

impl Tried {
    pub fn new(settings: &str, outcome: Outcome) -> Self {
        Self { settings: settings.into(), outcome, resources: None, counters: None, estimate: None }
    }

    pub fn without_times(&self) -> Self {
        if self.seconds().is_some() { Self { outcome: Outcome::Verified, ..self.clone() } } else { self.clone() }
    }

    pub fn fault(&self) -> Option<(Fault, &str)> {
        if let Outcome::Failed { fault, cause } = &self.outcome { Some((*fault, cause)) } else { None }
    }

    pub fn seconds(&self) -> Option<f64> {
        if let Outcome::Timed { seconds, .. } = self.outcome { Some(seconds) } else { None }
    }

    pub fn speed_up(&self) -> Option<f64> {
        if let Outcome::Timed { speed_up, .. } = self.outcome { speed_up } else { None }
    }
}
