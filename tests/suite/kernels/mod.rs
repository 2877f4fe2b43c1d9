//! Users' kernels: the loop from `new-kernel` to a verdict.

mod cache;
mod compiling;
mod contract;
mod coverage;
mod faults;
mod files;
mod huge;
mod inspect;
mod ladder;
mod modern;
mod profile;
mod right;
mod wrong;

use std::{fs, path::PathBuf};

use lltm::unstable::gpu::compile::Compiler;

use crate::support::{Outcome, bench, expect, program, skip};

/// Edits are made to this frozen copy, so that work on the built-in kernels does not move them.
const STARTER: &str = "tests/fixtures/kernels/starter-v1.cu";
const PER_ELEMENT: &str = "tests/fixtures/kernels/per-element-v1.cu";

/// nvcc, if there is one. Otherwise the test is reported as skipped.
fn nvcc() -> Option<PathBuf> {
    Compiler::nvcc().map(|nvcc| nvcc.program).inspect_err(|_| skip("needs nvcc")).ok()
}

/// A user's file, in a folder of its own that also holds its cache.
struct Kernel {
    folder: tempfile::TempDir,
    path: PathBuf,
    text: String,
}

impl Kernel {
    fn named(name: &str, text: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &text).unwrap();
        Self { folder, path, text }
    }

    /// The file with each first text, which must stand in it once, replaced by the second.
    #[track_caller]
    fn edited(original: &str, edits: &[(&str, &str)]) -> Self {
        let mut text = fs::read_to_string(original).unwrap();
        for (old, new) in edits {
            assert_eq!(text.matches(old).count(), 1, "`{old}` in {original}");
            text = text.replace(old, new);
        }
        let kernel = Self::named("my.cu", text);
        fs::copy("tests/fixtures/kernels/pointwise.cuh", kernel.path.with_file_name("pointwise.cuh")).unwrap();
        kernel
    }

    #[track_caller]
    fn starter(edits: &[(&str, &str)]) -> Self {
        Self::edited(STARTER, edits)
    }

    /// The program with `--kernel`.
    fn command(&self, arguments: &str) -> assert_cmd::Command {
        let mut command = bench(arguments);
        command.arg("--kernel").arg(&self.path);
        command.env("LLTM_CACHE_DIR", self.folder.path().join("cache"));
        command
    }

    /// Asserts that `check` on the emulator passes this file, with every phrase.
    #[track_caller]
    fn passes(&self, arguments: &str, phrases: &[&str]) {
        expect(
            &mut self.command(&format!("check --emulate --threads 1 {arguments}")),
            0,
            &[phrases, &[".cu: Ok"]].concat(),
        );
    }

    /// Asserts that `check` on the emulator fails this file alone, with every phrase.
    #[track_caller]
    fn is_rejected(&self, arguments: &str, phrases: &[&str]) -> Outcome {
        let found =
            expect(&mut self.command(&format!("check --emulate --threads 1 --one-failure {arguments}")), 1, phrases);
        assert!(
            found.stdout.contains(".cu: FAILED") && found.stdout.matches("FAILED").count() == 1,
            "{}",
            found.stdout
        );
        found
    }

    /// The same on the virtual GPU, where only the checker knows each tensor's extent.
    #[track_caller]
    fn is_rejected_on_a_gpu(&self, phrases: &[&str]) {
        if !tch::utils::has_cudart() {
            return skip("this libtorch has no CUDA half");
        }
        let mut command = bench("emulate --");
        command.arg(program()).args(["check", "-c"]).args(wrong::SMALL.split(' ')).arg("--kernel").arg(&self.path);
        expect(command.arg("--one-failure"), 1, phrases);
    }

    /// Gives the command that a failed check printed to a shell, and asserts that it fails with every phrase.
    #[track_caller]
    fn replays(&self, failure: &Outcome, phrases: &[&str]) {
        let arguments = failure.stdout.lines().find_map(|line| line.strip_prefix("  lltm-bench ")).unwrap();
        let mut shell = assert_cmd::Command::new("sh");
        shell.arg("-c").arg(format!("\"$0\" {arguments}")).arg(program());
        expect(shell.env("LLTM_CACHE_DIR", self.folder.path().join("cache")), 1, phrases);
    }

    /// `my.cu(LINE)`, as a compiler's error has it.
    #[track_caller]
    fn compiler_place(&self, phrase: &str) -> String {
        self.place(phrase).replace(':', "(") + ")"
    }

    /// `my.cu:LINE`, for the first line that holds `phrase`.
    #[track_caller]
    fn place(&self, phrase: &str) -> String {
        let line = self.text.lines().position(|line| line.contains(phrase)).unwrap() + 1;
        format!("{}:{line}", self.path.file_name().unwrap().display())
    }
}
