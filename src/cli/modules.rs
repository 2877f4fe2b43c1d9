//! The flags that bring in the user's Python.

use std::path::PathBuf;

use super::output::Terminal;
use crate::{run::UserCode, worker::python::Entry};

#[derive(clap::Args, Debug, Clone)]
pub struct ModuleArgs {
    /// Your own implementation: PyTorch, an extension or Triton. It is code, and runs with your rights [default NAME: LLTM, or ModelNew with --reference]
    #[arg(long, value_name = "FILE.py[:NAME]")]
    pub module: Option<Entry>,
    /// Makes --module any op: a file with Model, get_inputs() and get_init_inputs(), as in KernelBench
    #[arg(long, value_name = "FILE.py[:NAME]", requires = "module")]
    pub reference: Option<Entry>,
    /// Replace module-level sizes in both files
    #[arg(long, value_name = "NAME=VALUE,...", requires = "module", value_parser = assignments)]
    pub set: Vec<Assignments>,
    /// The interpreter [default: LLTM_PYTHON, or python3 with its own PyTorch or else this build's]
    #[arg(long, value_name = "PATH", requires = "module")]
    pub python: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct Assignments(Vec<(String, String)>);

/// A comma that no `NAME=` follows is part of a value, as in `shape=(3,4)`.
fn assignments(text: &str) -> Result<Assignments, &'static str> {
    let mut found: Vec<(String, String)> = Vec::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        match (part.split_once('='), found.last_mut()) {
            (Some((name, value)), _) => found.push((name.trim().into(), value.trim().into())),
            (None, Some((_, value))) if value.starts_with(['(', '[']) => *value += &format!(",{part}"),
            (None, _) => return Err("expected NAME=VALUE,..."),
        }
    }
    Ok(Assignments(found))
}

impl ModuleArgs {
    pub fn code(&self) -> UserCode {
        UserCode {
            module: self.module.clone(),
            reference: self.reference.clone(),
            values: self.set.iter().flat_map(|assignments| assignments.0.clone()).collect(),
            python: self.python.clone(),
            is_inference: false,
            may_shrink: false,
            observer: &Terminal,
        }
    }
}
