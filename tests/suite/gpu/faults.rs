//! Users' kernels that fault or hang on a GPU.

use std::{fs, path::PathBuf};

use lltm::unstable::{
    cell::op::{Values, generate},
    cell::{Dtype, Shape},
    files,
    gpu::compile::Compiler,
    report::Record,
};

use super::{TINY, saved};
use crate::support::{bench, expect, on_gpu_with_faults, on_virtual_gpu, program, skip};

const FORWARD: &str = "__device__ void forward(const LltmForward<T>& a) {";
const FIRST_OF_BACKWARD: &str = "__device__ void gates(const LltmBackward<T>& a) {";

/// A right file, with a statement for its first thread at the start of one kernel. Its path is the same in every run,
/// so that it is compiled once.
fn kernel(name: &str, start: &str, statement: &str) -> Option<PathBuf> {
    Compiler::nvcc().inspect_err(|_| skip("needs nvcc")).ok()?;
    let right = fs::read_to_string("tests/fixtures/kernels/per-element-v1.cu").unwrap();
    assert!(right.contains(start));
    let edited = right
        .replace(start, &format!("{start}\n  if (own_column() + blockIdx.y + threadIdx.y == 0) {{ {statement} }}"));
    let path = program().with_file_name(name);
    files::write_atomically(&path, |file| std::io::Write::write_all(file, edited.as_bytes())).unwrap();
    Some(path)
}

/// The check before a timing makes three calls, and warm-up and three runs make at least four more.
fn late_fault() -> Option<PathBuf> {
    kernel("late-fault.cu", FORWARD, "static __device__ int calls; if (++calls > 4) __trap();")
}

#[track_caller]
fn assert_failed(record: &Record, phrases: &[&str]) {
    let cause = record.failed.as_deref().unwrap_or_default();
    assert!(!record.is_timed() && phrases.iter().all(|phrase| cause.contains(phrase)), "{record:?}");
}

#[test]
fn a_fault_during_timing_names_its_kernel_and_keeps_its_record() {
    let Some(path) = on_gpu_with_faults().then(late_fault).flatten() else { return };
    for clock in ["wall", "device-warm", "graph-replay"] {
        let mut command = bench(&format!("cuda {TINY} --clock {clock} --kernel"));
        let (results, printed) = saved(command.arg(&path), 1, &["kernel forward_f32 faulted"]);
        assert_failed(&results.records[0], &["during timing", "kernel forward_f32 faulted"]);
        assert!(printed.stdout.is_empty() && !printed.stderr.contains("panicked"), "{}", printed.stderr);
    }
}

#[test]
fn all_keeps_the_cpus_times_and_stops_at_a_fault() {
    let Some(path) = on_gpu_with_faults().then(late_fault).flatten() else { return };
    let (results, _) = saved(bench(&format!("all {TINY} -b 2,3 --kernel")).arg(path), 1, &["forward_f32 faulted"]);
    let [py, cpp, py_on_gpu, faulty] = &results.records[..] else { panic!("{:?}", results.records) };
    assert!(py.is_timed() && cpp.is_timed());
    assert!(py_on_gpu.failed.is_none() && py_on_gpu.skipped.as_ref().unwrap().contains("late-fault.cu failed"));
    assert_failed(faulty, &["during timing"]);
}

#[test]
fn a_fault_before_the_guards_are_read_is_a_failed_check_with_a_replay() {
    let faulty = || kernel("early-fault.cu", FIRST_OF_BACKWARD, "__trap();");
    let Some(path) = on_gpu_with_faults().then(faulty).flatten() else { return };
    let folder = tempfile::tempdir().unwrap();
    let mut check = bench("check -c -b 2 -f 3 -s 4 --steps 2 --save-failure");
    check.arg(folder.path().join("inputs.safetensors")).arg("--kernel").arg(&path);
    let printed = expect(&mut check, 1, &["early-fault.cu: FAILED", "gates_f32", "faulted", "Replay them with"]);
    assert_eq!(printed.stdout.matches(": FAILED").count(), 1, "{}", printed.stdout);
    expect(bench("grad-check cuda -b 2 -f 3 -s 2 --kernel").arg(&path), 1, &["gates_f64", "faulted"]);

    let (results, _) = saved(bench(&format!("all -c {TINY} --kernel")).arg(&path), 1, &[]);
    let [py, cpp, faulty] = &results.records[..] else { panic!("{:?}", results.records) };
    assert!([py, cpp].iter().all(|record| record.skipped.as_ref().unwrap().contains("the GPU cannot be used")));
    assert_failed(faulty, &["gates_f32", "faulted"]);
}

#[test]
fn the_watchdog_ends_a_hung_kernel() {
    let hung = || kernel("hung.cu", FORWARD, "while (*(const volatile T*)a.bias < T(100)) {}");
    let Some(path) = on_gpu_with_faults().then(hung).flatten() else { return };
    let mut command = bench(&format!("cuda {TINY} --time-limit 0.5 --kernel"));
    expect(command.arg(path), 1, &["time limit: kernel forward_f32 is still running"]);
}

#[test]
fn the_watchdog_allows_for_the_virtual_gpus_pace() {
    if !on_virtual_gpu("") || Compiler::nvcc().inspect_err(|_| skip("needs nvcc")).is_err() {
        return;
    }
    // One thread does all of this file's backward, which takes the virtual GPU far longer than the limit itself.
    let arguments = "eval cuda --kernel tests/fixtures/tuning-faults.cu --time-limit 0.001 --inputs";
    let folder = tempfile::tempdir().unwrap();
    let [inputs, outputs] = ["inputs", "outputs"].map(|name| folder.path().join(format!("{name}.safetensors")));
    let shape = Shape::new(16, 32, 64);
    let case = generate(shape, Dtype::F32, Values::Normal, 1);
    case.unwrap().write(&inputs).unwrap();
    expect(bench(arguments).arg(inputs).arg("--output").arg(&outputs), 0, &[]);
    assert!(outputs.exists());
}
