//! Each command on a GPU, and what its results say about where they came from.

use std::sync::Arc;

use lltm::unstable::{
    gpu::{self, Target},
    report::{Record, summary},
};
use tch::Device;

use super::{TINY, saved};
use crate::support::{bench, expect, has_card, on_gpu, on_virtual_gpu, python, succeed};

const LABEL: &str = " (emulated on CPU, not GPU time)";

#[track_caller]
fn assert_timed_on_the_gpu(record: &Record) {
    assert!(record.is_timed() && record.device == gpu::device_name(Device::Cuda(0)), "{record:?}");
    assert_eq!((record.emulated, record.tf32), (!has_card(), Some(false)), "{record:?}");
}

#[test]
fn each_implementation_is_timed_with_tf32_off_whatever_the_environment_says() {
    if !on_gpu() {
        return;
    }
    for implementation in ["py -c", "cpp -c", "cuda"] {
        let mut command = bench(&format!("{implementation} {TINY}"));
        command.env("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1").env("NVIDIA_TF32_OVERRIDE", "1");
        let (results, printed) = saved(&mut command, 0, &["Forward: "]);
        assert_timed_on_the_gpu(&results.records[0]);
        assert_eq!(printed.stdout.trim_end().ends_with(LABEL), !has_card(), "{}", printed.stdout);
        assert_eq!(results.ceilings.len(), usize::from(has_card()));
    }
}

#[test]
fn all_times_py_on_the_gpu_as_the_baseline_of_cuda() {
    if !on_gpu() {
        return;
    }
    let (results, printed) = saved(&mut bench(&format!("all {TINY}")), 0, &[]);
    let places: Vec<_> = results.records.iter().map(|record| (&*record.name, record.device == "cpu")).collect();
    assert_eq!(places, [("py", true), ("cpp", true), ("py", false), ("cuda", false)]);
    let [.., py, cuda] = &results.records[..] else { unreachable!() };
    [py, cuda].into_iter().for_each(assert_timed_on_the_gpu);
    let as_on_a_card = |record: &Record| Record { emulated: false, ..record.clone() };
    assert!(summary::is_baseline_of(&as_on_a_card(py), &as_on_a_card(cuda)));
    let row = printed.stdout.lines().find(|line| line.starts_with("cuda")).unwrap();
    let has_speed_up = row.split(' ').any(|word| word.ends_with('x'));
    assert_eq!((has_speed_up, row.contains("emulated")), (has_card(), !has_card()), "{row}");
    assert_eq!(results.ceilings.len(), 1 + usize::from(has_card()));
}

#[test]
fn the_checks_pass() {
    if !on_gpu() {
        return;
    }
    expect(&mut bench("check -c -b 3 -f 17 -s 5 --steps 2"), 0, &["py: Ok", "cpp: Ok", "cuda: Ok"]);
    expect(&mut bench("grad-check cuda -b 2 -f 3 -s 2"), 0, &["Ok"]);
    expect(&mut bench("doctor"), 0, &["right at one shape on GPU 0"]);
}

#[test]
fn models_and_perceptrons_are_timed_and_labelled() {
    if !on_gpu() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut models = bench("models -c --model resnet18 -b 2 --image-size 32 -r 1 --threads 1 --csv");
    let (results, printed) = saved(models.arg(folder.path().join("times.csv")), 0, &[]);
    assert_timed_on_the_gpu(&results.records[0]);
    let labelled = usize::from(!has_card());
    assert_eq!(printed.stdout.matches(&format!("ms{LABEL}\n")).count(), 4 * labelled, "{}", printed.stdout);
    assert_eq!(std::fs::read_to_string(folder.path().join("times.csv")).unwrap().matches(LABEL).count(), labelled);

    let (results, printed) = saved(&mut bench("mlp -n 8 -b 2 -r 2 --threads 1"), 0, &[]);
    assert_timed_on_the_gpu(&results.records[1]);
    assert_eq!((results.records[0].emulated, results.records[0].tf32), (false, None));
    for line in printed.stdout.lines().filter(|line| line.contains("===>")) {
        assert_eq!(line.ends_with(LABEL), line.contains("@ GPU") && !has_card(), "{line}");
    }
}

#[test]
fn a_torchscript_file_that_gets_fused_is_timed() {
    if !on_gpu() {
        return;
    }
    let Some(mut python) = python("torch") else { return };
    let folder = tempfile::tempdir().unwrap();
    succeed(python.arg("tests/python/models_scripts.py").arg(folder.path()));
    let mut models = bench("models -c --model pointwise.pt --input-shape 5 -b 2 -r 2 --threads 1");
    // libtorch then prints each kernel that it generates, and does not hide a failure to compile one.
    models.env("PYTORCH_JIT_LOG_LEVEL", ">>cuda_codegen").env("PYTORCH_TENSOREXPR_FALLBACK", "0");
    let (results, _) = saved(models.current_dir(&folder), 0, &["void fused_"]);
    assert_timed_on_the_gpu(&results.records[0]);
}

#[test]
fn the_peers_copy_no_inputs_or_weights() {
    if on_gpu()
        && let Some(mut python) = python("torch")
    {
        succeed(python.arg("tests/python/peers_graph.py").env("PYTHONDONTWRITEBYTECODE", "1"));
    }
}

#[test]
fn the_process_keeps_one_context_and_a_name_needs_none() {
    if !on_virtual_gpu("--devices 2") {
        return;
    }
    let is_active = |ordinal| {
        let mut flags = 0;
        let mut active = 0;
        #[allow(unsafe_code)]
        // SAFETY: both pointers are valid for the call.
        let answer = unsafe { cudarc::driver::sys::cuDevicePrimaryCtxGetState(ordinal, &mut flags, &mut active) };
        answer.result().map(|()| active != 0).unwrap()
    };
    let second = Target::Gpu(1);
    assert!(gpu::device_name(second.device()).contains("emulated") && gpu::Throttle::of(second).is_some());
    assert!(!is_active(1));
    drop(second.context().unwrap());
    assert!(is_active(1) && Arc::ptr_eq(&second.context().unwrap(), &second.context().unwrap()));
}

#[test]
fn the_second_device_can_be_chosen() {
    if !on_virtual_gpu("--devices 2") {
        return;
    }
    for command in ["cuda", "cuda --clock device-flushed", "all --clock graph-replay"] {
        let (results, _) = saved(&mut bench(&format!("{command} --device 1 {TINY}")), 0, &[]);
        results.records.iter().for_each(assert_timed_on_the_gpu);
    }
    expect(&mut bench("cuda --device 2"), 3, &["there is no GPU 2", "0 (", "1 ("]);
}

#[test]
fn a_power_cap_is_flagged_only_if_the_clock_drops() {
    if !on_virtual_gpu("") {
        return;
    }
    for (reasons, percent, throttled) in [("0x4", "98", false), ("0x4", "50", true), ("0x1", "10", false)] {
        let mut command = bench(&format!("cuda {TINY}"));
        command.env("LLTM_EMULATED_THROTTLE", reasons).env("LLTM_EMULATED_CLOCK", percent);
        let (results, printed) = saved(&mut command, 0, &[]);
        assert_eq!((results.records[0].throttled, printed.stderr.contains("was throttled")), (throttled, throttled));
    }
}
