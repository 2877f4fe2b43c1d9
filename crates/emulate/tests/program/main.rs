//! The `lltm-emulate` program, and the virtual GPU under it. These tests need nvcc, a C compiler, and the wheels
//! of cuBLAS and NVRTC, but no libtorch.

mod api;
mod command;
mod estimates;
mod features;
mod findings;
mod hooks;
mod images;
mod order;
mod summary;

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
};

use lltm_test_support::{cache_folder, compiled};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_lltm-emulate");

/// The program, with a cache that is not the user's.
fn program() -> Command {
    let mut command = Command::new(PROGRAM);
    command.env("LLTM_CACHE_DIR", cache_folder());
    command
}

/// `lltm-emulate FLAGS --`, to which the command is added.
fn emulate(flags: &str) -> Command {
    let mut command = program();
    command.args(flags.split_whitespace()).arg("--");
    command
}

/// A file of `fixtures/`, built under the program as a user would.
fn built(name: &str, flags: &str) -> PathBuf {
    let mut nvcc = emulate("");
    nvcc.arg("nvcc").args(flags.split_whitespace());
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{name}.cu"));
    compiled(nvcc, &source, include_str!("../../src/toolkit.rs"))
}

/// A folder from which programs can run, as they may not from the temporary one.
fn scratch() -> TempDir {
    tempfile::tempdir_in(cache_folder()).unwrap()
}

/// Starts a script, and waits for its first line.
fn start(script: &str) -> (Child, BufReader<ChildStdout>) {
    let mut command = emulate("");
    // A program that is killed cannot remove its journal.
    command.env("TMPDIR", cache_folder()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.args(["sh", "-c", script]).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    assert_ne!(stdout.read_line(&mut String::new()).unwrap(), 0);
    (child, stdout)
}

struct Printed {
    stdout: String,
    stderr: String,
}

/// Asserts the exit code, and that stdout and stderr together hold every phrase.
#[track_caller]
fn expect(command: &mut Command, code: i32, phrases: &[&str]) -> Printed {
    let output = command.output().expect("the program starts");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let printed = format!("{stdout}{stderr}");
    assert_eq!(output.status.code(), Some(code), "{printed}");
    for phrase in phrases {
        assert!(printed.contains(phrase), "no `{phrase}` in:\n{printed}");
    }
    Printed { stdout, stderr }
}
