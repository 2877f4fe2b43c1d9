//! The user's Python, through `--module` and `--reference`.

mod any_op;
mod audit;
mod builds;
mod domain;
mod errors;
mod examples;
mod gpu;
mod inference;
mod ops;
mod report;
mod sizes;
mod timing;
mod tolerance;
mod versus;
mod wrong;

use std::fs;

use tempfile::TempDir;

use crate::support::{Outcome, bench, expect, program, python};

const PLAIN_CELL: &str = include_str!("../../../examples/lltm/python/lltm.py");
/// Line 6 is the body of `Model.forward`.
const SOFTMAX: &str = "import torch
rows = 4
columns = 7
class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)
def get_inputs():
    return [torch.randn(rows, columns)]
";

/// A user's folder, in which the commands run.
struct Project(TempDir);

impl Project {
    /// None, and the test is skipped, where there is no PyTorch.
    fn new() -> Option<Self> {
        python("torch").map(|_| Self(tempfile::tempdir().unwrap()))
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> &Self {
        fs::write(self.0.path().join(name), text).unwrap();
        self
    }

    /// `reference.py`, and a `mine.py` whose line 4 is `body`.
    fn softmax(&self, body: &str) -> &Self {
        let module = format!(
            "import os, sys, time, torch\nclass ModelNew(torch.nn.Module):\n  def forward(self, x):\n    {body}\n"
        );
        self.write("reference.py", SOFTMAX).write("mine.py", module)
    }

    /// `lltm.py`: the plain cell with one change.
    #[track_caller]
    fn cell(&self, old: &str, new: &str) -> &Self {
        assert!(PLAIN_CELL.contains(old));
        self.write("lltm.py", PLAIN_CELL.replacen(old, new, 1))
    }

    fn command(&self, arguments: &str) -> assert_cmd::Command {
        let mut command = bench(arguments);
        command.current_dir(self.0.path());
        command
    }

    #[track_caller]
    fn expect(&self, arguments: &str, code: i32, phrases: &[&str]) -> Outcome {
        expect(&mut self.command(arguments), code, phrases)
    }

    /// Checks `mine.py` against `reference.py`.
    #[track_caller]
    fn check(&self, flags: &str, code: i32, phrases: &[&str]) -> Outcome {
        self.expect(&format!("check --reference reference.py --module mine.py {flags}"), code, phrases)
    }

    /// `op.py`: a file of tests/fixtures/modules/cases, which holds a reference and several modules.
    fn case(&self, name: &str) -> &Self {
        self.write("op.py", fs::read(format!("tests/fixtures/modules/cases/{name}.py")).unwrap())
    }

    /// Runs the command on one class of `op.py`. `arguments` starts with that class's name.
    #[track_caller]
    fn run(&self, command: &str, arguments: &str, code: i32, phrases: &[&str]) -> Outcome {
        self.expect(&format!("{command} --threads 1 --reference op.py --module op.py:{arguments}"), code, phrases)
    }

    /// Runs the command that a failed check has printed, through a shell.
    #[track_caller]
    fn replay(&self, failure: &Outcome, code: i32, phrases: &[&str]) {
        let line = failure.stdout.lines().find_map(|line| line.strip_prefix("  lltm-bench ")).expect("a replay");
        let mut shell = assert_cmd::Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {line}")]).arg(program()).current_dir(self.0.path());
        expect(shell.env("LLTM_CACHE_DIR", self.0.path()), code, phrases);
    }
}
