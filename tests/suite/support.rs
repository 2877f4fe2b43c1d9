//! What the tests share. Paths are relative to the working directory, so that they also hold in a GPU bundle.

use std::{path::PathBuf, process::Command, sync::LazyLock};

use lltm::unstable::{
    gpu::{self, Target},
    torch,
};
use tch::Device;

pub use crate::harness::skip;

const MARK: &str = "LLTM_TEST_IS_RERUN";

/// Whether the CUDA tests run on a GPU. With `LLTM_REQUIRE_GPU=1`, having none is a failure.
pub fn has_gpu() -> bool {
    let found = gpu::device_count() > 0;
    let required = std::env::var("LLTM_REQUIRE_GPU").is_ok_and(|value| value == "1");
    assert!(found || !required, "LLTM_REQUIRE_GPU is set, but {}", gpu::why_no_gpu());
    torch::set_tf32(false).unwrap();
    found
}

/// The GPU where there is one, and the emulator elsewhere. One process cannot have both.
pub fn target(checked: bool) -> Target {
    if has_gpu() { Target::Gpu(0) } else { Target::emulator(checked) }
}

/// `cuda`, as the command line must say it on this machine.
pub fn cuda_here() -> &'static str {
    if has_gpu() { "cuda" } else { "cuda --emulate" }
}

/// The program under test.
pub fn program() -> PathBuf {
    std::env::var_os("LLTM_BENCH").map_or_else(|| env!("CARGO_BIN_EXE_lltm-bench").into(), PathBuf::from)
}

/// The program with `arguments`, split at spaces, and a cache that is not the user's.
pub fn bench(arguments: &str) -> assert_cmd::Command {
    let mut command = assert_cmd::Command::new(program());
    command.args(arguments.split_whitespace()).env("LLTM_CACHE_DIR", program().with_file_name("test-cache"));
    command
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn outcome(command: &mut assert_cmd::Command) -> Outcome {
    let output = command.output().expect("the program starts");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Asserts the exit code, and that stdout and stderr together hold every phrase.
#[track_caller]
pub fn expect(command: &mut assert_cmd::Command, code: i32, phrases: &[&str]) -> Outcome {
    let found = outcome(command);
    let printed = format!("{}{}", found.stdout, found.stderr);
    assert_eq!(found.code, Some(code), "{printed}");
    for phrase in phrases {
        assert!(printed.contains(phrase), "no `{phrase}` in:\n{printed}");
    }
    found
}

pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let is_met = (0..2_400).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        condition()
    });
    assert!(is_met, "gave up waiting until {what}");
}

/// The command lines that name this text.
pub fn processes_naming(text: &str) -> Vec<String> {
    let lines = std::fs::read_dir("/proc").unwrap().flat_map(|entry| std::fs::read(entry?.path().join("cmdline")));
    lines.map(|line| String::from_utf8_lossy(&line).into_owned()).filter(|line| line.contains(text)).collect()
}

/// Python, if it has the comma-separated `modules`. Otherwise the test is reported as skipped.
pub fn python(modules: &str) -> Option<Command> {
    static PYTHON: LazyLock<String> = LazyLock::new(|| std::env::var("LLTM_PYTHON").unwrap_or("python3".into()));
    let probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1].split(','))))";
    if Command::new(&*PYTHON).args(["-c", probe, modules]).status().is_ok_and(|status| status.success()) {
        return Some(Command::new(&*PYTHON));
    }
    skip(&format!("needs Python with {modules}; scripts/cargo test provides it"));
    None
}

/// Runs a helper program that must succeed, and returns its stdout.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().expect("the helper starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The running test alone, in a new process.
pub fn this_test() -> Vec<std::ffi::OsString> {
    let name = std::thread::current().name().expect("the harness names a test's thread").to_owned();
    vec![std::env::current_exe().unwrap().into(), name.into(), "--exact".into()]
}

/// Whether the GPU is real hardware, so that its times are not labelled, and are ranked.
pub fn has_card() -> bool {
    has_gpu() && !gpu::is_emulated(Device::Cuda(0))
}

/// Whether the running test, which needs a GPU, is to go on in this process. With no GPU it is not: this call has
/// then run it in a new process on the virtual GPU, and fails if that did.
#[track_caller]
pub fn on_gpu() -> bool {
    has_gpu() || rerun_emulated("", &[0])
}

/// As [`on_gpu`], for a test that makes kernels fault. `emulate` exits 1 for those, whatever its command did.
#[track_caller]
pub fn on_gpu_with_faults() -> bool {
    has_card() || rerun_emulated("", &[0, 1])
}

/// As [`on_gpu`], but the test always gets a process of its own, under `emulate` with these flags.
#[track_caller]
pub fn on_virtual_gpu(flags: &str) -> bool {
    rerun_emulated(flags, &[0])
}

/// True in the new process, and false in the one that started it.
#[track_caller]
fn rerun_emulated(flags: &str, codes: &[i32]) -> bool {
    if std::env::var_os(MARK).is_some() {
        assert!(has_gpu(), "under `emulate`, {}", gpu::why_no_gpu());
        return true;
    }
    let found = outcome(bench(&format!("emulate {flags} --")).args(this_test()).env(MARK, "1"));
    if found.code == Some(3) && found.stderr.contains("`emulate` needs") {
        skip(found.stderr.trim());
        return false;
    }
    adopt(&found, codes);
    false
}

/// Whether the running test, which needs the process to itself, is to go on in this one.
#[track_caller]
pub fn alone() -> bool {
    let (is_rerun, words) = (std::env::var_os(MARK).is_some(), this_test());
    if !is_rerun {
        adopt(&outcome(assert_cmd::Command::new(&words[0]).args(&words[1..]).env(MARK, "1")), &[0]);
    }
    is_rerun
}

/// Takes the result of the same test in another process as this one's.
#[track_caller]
fn adopt(found: &Outcome, codes: &[i32]) {
    let is_ignored = found.stdout.contains("test result: ok. 0 passed; 0 failed; 1 ignored");
    let is_fine = is_ignored || found.stdout.contains("test result: ok. 1 passed");
    assert!(is_fine && found.code.is_some_and(|code| codes.contains(&code)), "{}{}", found.stdout, found.stderr);
    if is_ignored {
        let line = found.stdout.lines().find_map(|line| line.split_once("... ignored")).unwrap_or_default().1;
        skip(line.trim_matches([' ', ',', '(', ')']));
    }
}
