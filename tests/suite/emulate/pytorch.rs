//! PyTorch, Triton and an extension on the virtual GPU.

use lltm::unstable::gpu::virtual_gpu::Profile;

use super::emulate;
use crate::support::{expect, program, python};

#[track_caller]
fn run(flags: &str, modules: &str, arguments: &str, code: i32, phrases: &[&str]) {
    let (Some(python), Some(mut command)) = (python(modules), emulate(flags)) else { return };
    // Building the extension takes minutes, so it is kept.
    command.env("TORCH_EXTENSIONS_DIR", program().with_file_name("test-extensions"));
    command.env("TORCHINDUCTOR_COMPILE_THREADS", "1").arg(python.get_program()).args(arguments.split(' '));
    expect(&mut command, code, phrases);
}

#[test]
fn libtorchs_operations_streams_and_graphs_behave_as_on_a_card() {
    run("--strict --devices 2", "torch", "tests/python/emulate_torch.py", 0, &["\nOK"]);
}

#[test]
fn missing_waits_and_stale_graphs_are_found_with_their_python_lines() {
    let phrases = [
        "summary: 4 faults, 1 warning",
        "call record_stream",
        "in aten::cos on the default stream, at emulate_order.py:18",
        "the memory was allocated at emulate_order.py:15",
        "read by the host after the write by aten::copy_",
        "freed after the graph was made\n  in aten::exp",
        "128 of the 256 bytes that are copied to the host were never written",
    ];
    run("", "torch", "tests/python/emulate_order.py", 1, &phrases);
    run("--strict", "torch", "tests/python/emulate_order.py fixed", 0, &[]);
}

#[test]
fn a_profile_has_libtorchs_launches_beside_the_ops_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = format!("--card h100 --sample --profile {}", file.path().display());
    let (Some(python), Some(mut command)) = (python("torch"), emulate(&flags)) else { return };
    let library = std::env::current_exe().unwrap().with_file_name("liblltm.so");
    command.env("LLTM_LIBRARY", library).env("LLTM_TEST_DEVICE", "cuda").arg(python.get_program());
    expect(command.arg("tests/python/emulate_launches.py"), 0, &["library: roofline only"]);
    let profile: Profile = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let mut found: Vec<_> = profile.kernels.iter().map(|kernel| (&*kernel.name, kernel.launches)).collect();
    found.sort();
    // The op's gradients are dense, so `d_old_h` and `d_input` have a product each.
    let products = [("aten::addmm", 1), ("aten::addmm_", 1), ("aten::mm", 3)];
    assert_eq!(found, [&products[..], &[("backward_gates_f32", 1), ("forward_gates_f32", 1)]].concat());
    let library = profile.kernels.iter().filter(|kernel| kernel.is_library()).flat_map(|kernel| &kernel.estimate);
    assert_eq!(library.map(|estimate| estimate.flops).sum::<f64>(), 3.0 * 2.0 * 64.0 * 768.0 * 1536.0);
}

#[test]
fn python_waits_for_autograds_thread_before_it_ends() {
    run("", "torch", "tests/python/emulate_exit.py", 0, &["autograd's thread finished"]);
}

#[test]
fn tritons_kernels_give_pytorchs_answers() {
    run("--arch sm_80", "torch,triton", "tests/python/emulate_triton.py Triton", 0, &["Ran 4 tests"]);
}

#[test(slow)]
fn tritons_products_for_hopper_give_pytorchs_answers() {
    run("", "torch,triton", "tests/python/emulate_hopper.py", 0, &["Ran 5 tests"]);
}

#[test(slow)]
fn compiled_and_fused_models_run() {
    run("--arch sm_80", "torch,triton", "tests/python/emulate_triton.py Compilers", 0, &["Ran 3 tests"]);
}

#[test(slow)]
fn faults_among_tensors_are_found_with_their_python_lines() {
    for (test, phrase) in [
        ("overrun_within_the_allocators_block", "past the end of a tensor"),
        ("recycled_memory_is_uninitialised", "uninitialised"),
        ("race_between_programs", "race in global memory"),
        ("use_after_free", "freed"),
    ] {
        let arguments = format!("tests/python/emulate_triton.py Faults.test_{test}");
        run("--arch sm_80", "torch,triton", &arguments, 1, &[phrase, "increment", "emulate_triton.py:", "\nOK"]);
    }
}

#[test(slow)]
fn an_ordinary_extension_builds_and_passes_gradcheck() {
    // PyTorch waits for ever on the lock of a build that was killed.
    let _ = std::fs::remove_file(program().with_file_name("test-extensions/swiglu_kernels/lock"));
    run("", "torch", "examples/extension/swiglu.py", 0, &["gradcheck: True"]);
}
