//! A module that builds an extension, when the run is ended or the environment has changed.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use super::{Project, SOFTMAX};
use crate::support::{expect, processes_naming, program, succeed, wait_until};

/// It includes none of PyTorch's headers, and so builds in a moment.
const MODULE: &str = "import ctypes, os, torch, torch.utils.cpp_extension as extensions
source = os.path.abspath('factor.cpp')
library = extensions.load('factor', [source], build_directory=os.path.abspath('build'), is_python_module=False)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1) * ctypes.CDLL(library).factor()
";
const CHECK: &str = "check --reference reference.py --module mine.py --one-failure";

impl Project {
    fn with_extension() -> Option<Self> {
        let project = Self::new()?;
        project.write("reference.py", SOFTMAX).write("mine.py", MODULE);
        project.write("factor.cpp", "#include \"factor.h\"\nextern \"C\" int factor() { return FACTOR; }\n");
        for folder in ["build", "tmp"] {
            fs::create_dir(project.path(folder)).unwrap();
        }
        Some(project)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn temporary_folders(&self) -> usize {
        fs::read_dir(self.path("tmp")).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir()).count()
    }
}

#[test(slow)]
fn a_build_that_is_ended_leaves_nothing_in_the_next_ones_way() {
    let Some(project) = Project::with_extension() else { return };
    // The compiler waits at this header for ever.
    succeed(Command::new("mkfifo").arg(project.path("factor.h")));
    let compilers = || processes_naming(project.path("factor.cpp").to_str().unwrap());
    for (signal, code) in [("TERM", Some(143)), ("KILL", None)] {
        let mut command = Command::new(program());
        command.args(CHECK.split(' ')).current_dir(project.path("")).env("TMPDIR", project.path("tmp"));
        let mut run = command.stderr(Stdio::null()).spawn().unwrap();
        wait_until("the compiler runs", || compilers().iter().any(|line| line.contains("cc1plus")));
        succeed(Command::new("sh").args(["-c", &format!("kill -s {signal} {}", run.id())]));
        assert_eq!(run.wait().unwrap().code(), code);
        wait_until("no compiler is left", || compilers().is_empty());
        if signal == "TERM" {
            assert!(!project.path("build/lock").exists() && project.temporary_folders() == 0);
        }
    }
    assert!(project.temporary_folders() > 0);
    fs::remove_file(project.path("factor.h")).unwrap();
    // As any Python leaves it that is killed in a build.
    project.write("build/lock", "").write("factor.h", "#define FACTOR 1\n");
    let found = expect(project.command(CHECK).env("TMPDIR", project.path("tmp")), 0, &["mine.py: Ok"]);
    assert!(!found.stderr.contains("waiting for another build"), "{}", found.stderr);
    assert_eq!(project.temporary_folders(), 0);
}

#[test(slow)]
fn a_live_builds_lock_is_waited_for_and_a_changed_include_path_builds_again() {
    let Some(project) = Project::with_extension() else { return };
    for (folder, factor) in [("right", 1), ("wrong", 2)] {
        fs::create_dir(project.path(folder)).unwrap();
        project.write(&format!("{folder}/factor.h"), format!("#define FACTOR {factor}\n"));
    }
    let lock = fs::File::create(project.path("build/lock")).unwrap();
    let mut command = Command::new(program());
    command.args(CHECK.split(' ')).current_dir(project.path("")).env("CPATH", project.path("right"));
    let notes = fs::File::create(project.path("notes")).unwrap();
    let mut run = command.stdout(Stdio::null()).stderr(notes).spawn().unwrap();
    wait_until("it waits", || fs::read_to_string(project.path("notes")).unwrap().contains("another build"));
    assert!(!project.path("build/build.ninja").exists());
    // That build ends with nothing to load.
    drop(lock);
    assert!(run.wait().unwrap().success());
    expect(project.command(CHECK).env("CPATH", project.path("wrong")), 1, &["mine.py: FAILED"]);
}
