//! No answer comes from code that was compiled from something else, and a full disk is not the file's fault.

use std::{fs, path::PathBuf};

use super::Kernel;
use crate::support::{expect, program, skip};

/// Right for one element, unless its header or a flag spoils it.
const SOURCE: &str = "#include \"lltm.h\"
#define CHOSEN <verdict.h>
#include CHOSEN
#if defined(SPOIL) || !IS_RIGHT
#define OFFSET -1
#else
#define OFFSET 0
#endif
LLTM_CONTRACT(2);
LLTM_PARAM(THREADS, 32, 64);
template <typename T>
__device__ void forward(const LltmForward<T>& a) {
  if (threadIdx.x) return;
  for (int column = 0; column < a.state; ++column) {
    T gates[3];
    for (int gate = 0; gate < 3; ++gate) {
      const int unit = gate * a.state + column;
      gates[gate] = a.bias[unit] + a.weights[2 * unit] * a.old_h[0] + a.weights[2 * unit + 1] * a.input[0];
    }
    const T cell = a.old_cell[0] + (gates[2] > 0 ? gates[2] : expm1(gates[2])) / (1 + exp(-gates[0]));
    a.new_cell[0] = cell;
    a.new_h[OFFSET] = tanh(cell) / (1 + exp(-gates[1]));
  }
}
LLTM_FORWARD(forward, types(f32), block(THREADS), grid(1));
";
const CHECK: &str = "check --emulate --one-failure --threads 1 -b 1 -f 1 -s 1";
const WRONG: &str = "before the start of `new_h`";

impl Kernel {
    /// Writes `verdict.h` in a folder of this name, and returns the folder.
    fn header_in(&self, name: &str, is_right: bool) -> PathBuf {
        let folder = self.folder.path().join(name);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("verdict.h"), format!("#define IS_RIGHT {}\n", u8::from(is_right))).unwrap();
        folder
    }

    #[track_caller]
    fn is_judged(&self, variables: &[(&str, &str)], is_right: bool) {
        let (code, phrase) = if is_right { (0, "my.cu: Ok") } else { (1, WRONG) };
        expect(self.command(CHECK).envs(variables.iter().copied()), code, &[phrase]);
    }
}

fn kernel() -> Option<Kernel> {
    super::nvcc().map(|_| Kernel::named("my.cu", SOURCE.into()))
}

#[test]
fn a_header_is_followed_wherever_the_compiler_finds_it() {
    let Some(kernel) = kernel() else { return };
    let [early, late] = ["early", "late é"].map(|name| kernel.folder.path().join(name).display().to_string());
    let search = [("CPATH", &*format!("{early}:{late}"))];
    kernel.header_in("late é", true);
    kernel.is_judged(&search, true);
    kernel.header_in("late é", false);
    kernel.is_judged(&search, false);
    kernel.header_in("early", true);
    kernel.is_judged(&search, true);
    kernel.header_in("flagged", false);
    kernel.is_judged(
        &[search[0], ("NVCC_APPEND_FLAGS", &format!("-I{}/flagged", kernel.folder.path().display()))],
        false,
    );
}

#[test]
fn flags_are_followed_wherever_they_come_from() {
    let Some(kernel) = kernel() else { return };
    let options = kernel.header_in("", true).join("options");
    let from_file = [("NVCC_APPEND_FLAGS", &*format!("--options-file {}", options.display()))];
    fs::write(&options, "-DHARMLESS").unwrap();
    kernel.is_judged(&from_file, true);
    fs::write(&options, "-DSPOIL").unwrap();
    kernel.is_judged(&from_file, false);
    kernel.is_judged(&[], true);
    kernel.is_judged(&[("NVCC_PREPEND_FLAGS", "-DSPOIL=1/2")], false);
}

#[test]
fn nvrtc_follows_a_header_that_a_macro_names() {
    if !tch::utils::has_cudart() {
        return skip("this libtorch has no CUDA half");
    }
    let kernel = Kernel::named("my.cu", SOURCE.into());
    for is_right in [true, false] {
        kernel.header_in("", is_right);
        kernel.is_judged(&[("NVCC", "/nonexistent")], is_right);
    }
}

#[test]
fn a_tuning_log_is_resumed_only_with_the_same_headers() {
    let Some(kernel) = kernel() else { return };
    let log = kernel.folder.path().join("log");
    let tune = |is_right| {
        let mut command = kernel.command("tune cuda --emulate -b 1 -f 1 -s 1 --candidates 1");
        let _ = command.env("CPATH", kernel.header_in("headers", is_right)).arg("--log").arg(&log).output();
        fs::read_to_string(&log).unwrap()
    };
    let first = tune(true);
    assert!(first.contains("verified") && !first.contains(WRONG), "{first}");
    assert_eq!(tune(true), first);
    assert!(tune(false).contains(WRONG));
}

#[test]
fn a_full_disk_is_named_and_not_logged() {
    let Some(kernel) = kernel() else { return };
    let [disk, log] = ["disk", "log"].map(|name| kernel.folder.path().join(name));
    kernel.header_in("", true);
    fs::create_dir(&disk).unwrap();
    let on_small_disk = |variable: &str, options: &str, script: &str| {
        let mut command = assert_cmd::Command::new("unshare");
        let script = format!("mount -t tmpfs -o {options} none \"${variable}\" && {script}");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]).args([&program(), &kernel.path, &log]);
        command.env("LLTM_CACHE_DIR", kernel.folder.path().join("cache")).env(variable, &disk);
        command
    };
    if on_small_disk("TMPDIR", "size=4k", "true").ok().is_err() {
        return skip("needs a mount namespace of its own");
    }
    let tune = "\"$0\" tune cuda --emulate -b 1 -f 1 -s 1 --kernel \"$1\" --log \"$2\"";
    let disks =
        [("TMPDIR", "size=4k"), ("TMPDIR", "size=600k"), ("TMPDIR", "nr_inodes=12"), ("LLTM_CACHE_DIR", "size=4k")];
    for (variable, options) in disks {
        let phrases = [disk.to_str().unwrap(), "No space left", variable];
        let found = expect(&mut on_small_disk(variable, options, tune), 2, &phrases);
        assert!(!found.stderr.contains("does not compile"), "{}", found.stderr);
        assert_eq!(fs::read_to_string(&log).unwrap(), "");
    }
}
