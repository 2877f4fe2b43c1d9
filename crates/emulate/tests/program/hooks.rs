//! When the hooks are compiled. An empty library stands for libtorch, and a script for the C++ compiler.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
};

use tempfile::TempDir;

use crate::{built, emulate, expect, scratch};

const ANNOUNCEMENT: &str = "compiling the hooks for the PyTorch in";
const COMPILER: &str = r#"#!/bin/sh
echo compiled >>"$0.log"
while [ "$1" != -o ]; do shift; done
sleep 0.3
echo 'int puts(const char*); void* lltm_hooks_attach() { puts("attached"); return 0; }
void lltm_hooks_before_allocation() {}' | cc -shared -fPIC -xc - -o "$2"
"#;

struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(scratch());
        machine.write_compiler(COMPILER);
        machine.install_pytorch("torch");
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_compiler(&self, script: &str) {
        fs::write(self.path("compiler"), script).unwrap();
        fs::set_permissions(self.path("compiler"), Permissions::from_mode(0o755)).unwrap();
    }

    fn install_pytorch(&self, name: &str) {
        let torch = self.path(name);
        for file in ["include/torch/library.h", "lib/libtorch_cpu.so", "lib/libc10.so", "lib/libc10_cuda.so"] {
            fs::create_dir_all(torch.join(file).parent().unwrap()).unwrap();
            fs::write(torch.join(file), "").unwrap();
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-Wl,-soname,libtorch_cuda.so", "-xc", "/dev/null", "-o"]);
        expect(compiler.arg(torch.join("lib/libtorch_cuda.so")), 0, &[]);
    }

    /// In the script, `program` runs a correct kernel in a process that has loaded that PyTorch.
    fn run(&self, pytorch: &str, script: &str) -> Command {
        let program =
            format!(r#"program() {{ LD_PRELOAD=$LD_PRELOAD:{pytorch}/lib/libtorch_cuda.so "$0" adds_twice; }}"#);
        let mut command = emulate("");
        command.current_dir(self.0.path()).env("LLTM_CACHE_DIR", self.path("cache")).env("CXX", self.path("compiler"));
        command.args(["sh", "-c", &format!("{program}; {script}")]).arg(built("api", "-lcuda"));
        command
    }

    fn compilations(&self) -> usize {
        fs::read_to_string(self.path("compiler.log")).unwrap_or_default().lines().count()
    }
}

#[test]
fn they_are_compiled_once_for_each_installation() {
    let machine = Machine::new();
    expect(&mut machine.run("torch", "$0 adds_twice"), 0, &["passed"]);
    assert_eq!(machine.compilations(), 0);

    let printed = expect(&mut machine.run("torch", "program & program & program; wait"), 0, &[]);
    assert_eq!(printed.stdout, "attached\npassed\n".repeat(3));
    assert_eq!(printed.stderr.matches(ANNOUNCEMENT).count(), 1);
    assert!(!expect(&mut machine.run("torch", "program"), 0, &["attached"]).stderr.contains(ANNOUNCEMENT));
    assert_eq!(machine.compilations(), 1);

    machine.install_pytorch("other");
    expect(&mut machine.run("other", "program"), 0, &[ANNOUNCEMENT, "attached"]);
    // An upgrade in place.
    fs::write(machine.path("torch/lib/libc10.so"), "newer").unwrap();
    expect(&mut machine.run("torch", "program"), 0, &[ANNOUNCEMENT, "attached"]);
    assert_eq!(machine.compilations(), 3);
}

#[test]
fn a_missing_compiler_or_a_failed_build_is_exit_3_and_is_not_remembered() {
    let machine = Machine::new();
    let hidden = || machine.run("torch", "program >/dev/null 2>&1; true");
    expect(
        hidden().env("CXX", "no-such-compiler"),
        3,
        &["cannot run the C++ compiler `no-such-compiler`", "install g++"],
    );
    machine.write_compiler("#!/bin/sh\necho 'hooks.cpp:1: error: too old' >&2\nexit 1\n");
    expect(&mut hidden(), 3, &["error: too old", "use PyTorch 2.9 to 2.16"]);
    machine.write_compiler(COMPILER);
    expect(&mut machine.run("torch", "program"), 0, &["attached\npassed"]);
}
