//! The records of one command, with where and how they were measured.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Record;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// The program and its arguments.
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub seed: u64,
    #[serde(default)]
    pub machine: Machine,
    /// By component: `lltm-bench`, `libtorch`.
    #[serde(default)]
    pub versions: BTreeMap<String, String>,
    #[serde(default)]
    pub ceilings: Vec<Ceiling>,
    pub records: Vec<Record>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub cpu: String,
    /// Logical cores that the process may use.
    pub cores: usize,
    /// Operating system and architecture.
    pub system: String,
}

/// The most that a device was measured to do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    /// As in a record.
    pub device: String,
    pub dtype: String,
    /// Absent where it does not matter, as on a GPU.
    pub threads: Option<usize>,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

impl Results {
    /// The ceiling that was measured under this record's conditions.
    pub fn ceiling(&self, record: &Record) -> Option<&Ceiling> {
        self.ceilings.iter().find(|ceiling| {
            !record.emulated
                && ceiling.device == record.device
                && ceiling.dtype == record.dtype
                && ceiling.threads.is_none_or(|threads| threads == record.threads)
        })
    }
}

impl std::fmt::Display for Machine {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}, {} cores, {}", self.cpu, self.cores, self.system)
    }
}
