//! Users' kernels: the loop from `new-kernel` to a verdict.

mod inspect;

use std::{fs, path::PathBuf};

use lltm::unstable::cell::cuda::compile::Compiler;

use crate::support::{bench, skip};

/// Edits are made to this frozen copy, so that work on the built-in kernels does not move them.
const STARTER: &str = "tests/fixtures/kernels/starter-v1.cu";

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
        Self::named("my.cu", text)
    }

    #[track_caller]
    fn starter(edits: &[(&str, &str)]) -> Self {
        Self::edited(STARTER, edits)
    }

    /// The program with `--kernel`, and without nvcc, whose extra compilation would double the time.
    fn command(&self, arguments: &str) -> assert_cmd::Command {
        let mut command = bench(arguments);
        command.arg("--kernel").arg(&self.path);
        command.env("NVCC", "/nonexistent").env("LLTM_CACHE_DIR", self.folder.path().join("cache"));
        command
    }

    /// `my.cu:LINE`, for the first line that holds `phrase`.
    #[track_caller]
    #[allow(dead_code)]
    fn place(&self, phrase: &str) -> String {
        let line = self.text.lines().position(|line| line.contains(phrase)).unwrap() + 1;
        format!("{}:{line}", self.path.file_name().unwrap().display())
    }
}
