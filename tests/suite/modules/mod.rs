//! The user's Python, through `--module` and `--reference`.

mod any_op;
mod builds;
mod errors;
mod examples;
mod gpu;
mod ops;
mod timing;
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

    /// Runs the command that a failed check has printed, through a shell.
    #[track_caller]
    fn replay(&self, failure: &Outcome, code: i32, phrases: &[&str]) {
        let line = failure.stdout.lines().find_map(|line| line.strip_prefix("  lltm-bench ")).expect("a replay");
        let mut shell = assert_cmd::Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {line}")]).arg(program()).current_dir(self.0.path());
        expect(shell.env("LLTM_CACHE_DIR", self.0.path()), code, phrases);
    }
}
