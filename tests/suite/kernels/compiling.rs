//! Compilers: which one is used, what they leave behind, and their cache.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use lltm::unstable::{cell::cuda::Source, gpu::compile::Unit};

use super::{Kernel, PER_ELEMENT, modern::with_new_h, nvcc, wrong::SMALL};
use crate::support::{bench, expect, processes_naming, program, skip, wait_until};

/// Its templates take minutes to expand.
const SLOW: &str = "template <int DEPTH, int ID> __device__ float tree(float x) {
  if constexpr (DEPTH == 0) return x * ID;
  else return tree<DEPTH - 1, 2 * ID>(x) + tree<DEPTH - 1, 2 * ID + 1>(x + ID);
}
__global__ void slow(float* x) { *x = tree<17, 1>(*x); }
";

fn slow_kernel() -> Kernel {
    Kernel::named("my.cu", fs::read_to_string(PER_ELEMENT).unwrap() + SLOW)
}

fn entries(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test(slow)]
fn a_killed_run_leaves_no_compiler_and_the_next_clears_its_files() {
    let Some(_) = nvcc() else { return };
    let (kernel, temporary) = (slow_kernel(), tempfile::tempdir().unwrap());
    let inside = temporary.path().to_str().unwrap();
    for signal in ["INT", "KILL"] {
        let mut command = Command::new(program());
        command.args(["check", "--emulate", "--kernel"]).arg(&kernel.path).env("TMPDIR", inside).process_group(0);
        let mut run = command.env("LLTM_CACHE_DIR", kernel.folder.path()).stderr(Stdio::null()).spawn().unwrap();
        wait_until("the compiler runs", || processes_naming(inside).iter().any(|line| line.contains("cicc")));
        assert!(Command::new("sh").args(["-c", &format!("kill -s {signal} {}", run.id())]).status().unwrap().success());
        assert!(!run.wait().unwrap().success());
        wait_until("no compiler is left", || processes_naming(inside).is_empty());
    }
    assert_eq!(entries(temporary.path()), 1, "the second run cleared the first one's files");
    expect(with_new_h("").command(&format!("check --emulate {SMALL}")).env("TMPDIR", inside), 1, &[]);
    assert_eq!(entries(temporary.path()), 0);
}

#[test]
fn the_time_limit_ends_the_compiler() {
    let Some(_) = nvcc() else { return };
    let kernel = slow_kernel();
    let source = Source::read(&kernel.path).unwrap();
    let error = Unit { time_limit: Duration::from_secs(2), ..source.unit() }.ptx(87).err().unwrap();
    assert_eq!(error.to_string(), "my.cu did not compile within 2s");
    wait_until("no compiler is left", || processes_naming("compute_87").is_empty());
}

#[test]
fn the_cache_follows_the_content_of_headers_and_mends_itself() {
    let kernel = Kernel::edited("tests/fixtures/kernels/atomics-v1.cu", &[]);
    let (path, header) = (kernel.path.with_file_name("pointwise.cuh"), "tests/fixtures/kernels/pointwise.cuh");
    kernel.passes(SMALL, &[]);
    let cached = fs::read_dir(kernel.folder.path().join("cache/kernels")).unwrap().next().unwrap().unwrap().path();
    let (written, whole) = (fs::metadata(&cached).unwrap().modified().unwrap(), fs::read(&cached).unwrap());
    kernel.passes(SMALL, &[]);
    assert_eq!(fs::metadata(&cached).unwrap().modified().unwrap(), written);

    let zeroed = [&whole[..4096], &[0; 8192], &whole[4096 + 8192..]].concat();
    for damaged in [&zeroed, &whole[..5000]] {
        fs::write(&cached, damaged).unwrap();
        kernel.passes(SMALL, &[]);
        assert_ne!(fs::read(&cached).unwrap(), damaged);
    }

    fs::write(path, fs::read_to_string(header).unwrap().replace("a.new_h[at]", "a.new_h[at + 1]")).unwrap();
    kernel.is_rejected(SMALL, &["past the end of `new_h`", "at pointwise.cuh:11"]);
}

#[test]
fn nothing_is_executed_from_the_cache() {
    let kernel = Kernel::edited(PER_ELEMENT, &[]);
    let cache = kernel.folder.path().join("cache");
    fs::create_dir(&cache).unwrap();
    let without_execution = |script: &str| {
        let mut command = assert_cmd::Command::new("unshare");
        let script = format!("mount -t tmpfs -o noexec none \"$LLTM_CACHE_DIR\" && {script}");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]).args([program(), kernel.path.clone()]);
        command.env("LLTM_CACHE_DIR", &cache);
        command
    };
    if without_execution("true").ok().is_err() {
        return skip("needs a mount namespace of its own");
    }
    expect(&mut without_execution(&format!("\"$0\" check --emulate {SMALL} --kernel \"$1\"")), 0, &["my.cu: Ok"]);
}

#[test(slow)]
fn without_nvcc_libtorchs_own_compiler_serves() {
    if !tch::utils::has_cudart() {
        return skip("this libtorch has no CUDA half");
    }
    let without_nvcc = |mut command: assert_cmd::Command, code, phrases: &[&str]| {
        expect(command.env("NVCC", "/nonexistent"), code, phrases);
    };
    let check = format!("check --emulate {SMALL}");
    for file in ["per-element", "warp-reduction", "atomics", "starter"] {
        let kernel = Kernel::edited(&format!("tests/fixtures/kernels/{file}-v1.cu"), &[]);
        without_nvcc(kernel.command(&check), 0, &["my.cu: Ok"]);
    }
    let stray = Kernel::edited(
        PER_ELEMENT,
        &[
            ("__ldg(&a.old_h[row", "lltm_read(LltmGradient<T>{a.old_h, 1, 1}, -1, 0) + __ldg(&a.old_h[row"),
            (
                "typename Arguments>\n__device__ auto joined(const Arguments&",
                "template <typename> class Arguments, typename T>\n__device__ auto joined(const Arguments<T>&",
            ),
        ],
    );
    without_nvcc(stray.command(&check), 1, &["before the start of `old_h`", &format!("at {}", stray.place("-1, 0)"))]);
    let misspelt = with_new_h("misspelt;");
    without_nvcc(misspelt.command(&check), 2, &["does not compile with NVRTC", &misspelt.compiler_place("misspelt")]);
    without_nvcc(bench(&format!("{check} --config FORWARD_ROWS=2")), 0, &["cuda: Ok"]);
    without_nvcc(bench("inspect"), 0, &["forward_fused_f32"]);
}

#[test]
fn with_no_compiler_cuda_is_skipped_and_a_file_is_refused() {
    let without_any = |mut command: assert_cmd::Command, code, phrase| {
        command.env("NVCC", "/nonexistent").env("LLTM_NVRTC", "/nonexistent");
        expect(&mut command, code, &[phrase, "no nvcc was found", "pip install"]).stdout
    };
    for command in ["check", "all -r 2"] {
        let command = bench(&format!("{command} --emulate {SMALL} --config FORWARD_ROWS=2"));
        let printed = without_any(command, 0, "`cuda` is skipped");
        assert!(printed.contains("cpp") && !printed.contains("cuda"), "{printed}");
    }
    without_any(Kernel::edited(PER_ELEMENT, &[]).command("check --emulate"), 3, "set NVCC");
    without_any(bench("inspect"), 3, "set NVCC");
}
