//! The extensions in examples/, with the README's commands, and with the tutorial's faults planted in them.

use std::{fs, path::PathBuf};

use serde::Deserialize;

use crate::support::{bench, expect, program, python};

/// Builds take minutes, so they are kept. Each test has its own.
fn builds(owner: &str) -> PathBuf {
    let folder = program().with_file_name("test-extensions").join(owner);
    // PyTorch waits for ever on the lock of a build that was killed.
    for extension in fs::read_dir(&folder).into_iter().flatten() {
        let _ = fs::remove_file(extension.unwrap().path().join("lock"));
    }
    folder
}

#[track_caller]
fn run_as_in_the_readme(owner: &str, arguments: &str, phrases: &[&str]) {
    assert!(include_str!("../../../README.md").contains(&format!("lltm-bench {arguments}")));
    expect(bench(arguments).env("TORCH_EXTENSIONS_DIR", builds(owner)), 0, phrases);
}

#[test(slow)]
fn the_plain_cell_passes_the_suite() {
    let Some(_) = python("torch") else { return };
    run_as_in_the_readme("python", "all --module examples/lltm/python/lltm.py", &["lltm.py"]);
    for dtype in ["", "--dtype bf16", "--dtype f16"] {
        expect(&mut bench(&format!("check --module examples/lltm/python/lltm.py {dtype}")), 0, &["lltm.py: Ok ("]);
    }
}

#[test(slow)]
fn the_cpp_extension_is_checked_and_timed() {
    let Some(_) = python("torch") else { return };
    run_as_in_the_readme("cpp", "all --module examples/lltm/cpp/lltm.py", &["lltm.py", "backward"]);
    expect(
        bench("check --module examples/lltm/cpp/lltm.py").env("TORCH_EXTENSIONS_DIR", builds("cpp")),
        0,
        &["lltm.py: Ok ("],
    );
}

#[test(slow)]
fn the_cuda_extension_is_checked_timed_and_profiled() {
    let Some(_) = python("torch") else { return };
    let module = "--module examples/lltm/cuda/lltm.py";
    run_as_in_the_readme("cuda", &format!("cuda {module} --emulate"), &["Forward: ", "emulated on CPU, not GPU time"]);
    let phrases = ["one forward and one backward", "lltm_forward", "lltm_backward"];
    expect(bench(&format!("profile {module}")).env("TORCH_EXTENSIONS_DIR", builds("cuda")), 0, &phrases);
}

#[test(slow)]
fn another_op_is_checked_and_timed() {
    let Some(_) = python("torch") else { return };
    let arguments = "all --module examples/extension/swiglu.py --reference examples/extension/reference.py --emulate";
    run_as_in_the_readme("swiglu", arguments, &["swiglu.py", "backward", "emulated on CPU, not GPU time"]);
}

#[derive(Deserialize)]
struct Planted {
    name: String,
    edits: Vec<Edit>,
}

#[derive(Deserialize)]
struct Edit {
    old: String,
    new: String,
}

#[test(slow)]
fn each_of_the_tutorials_faults_is_caught() {
    let Some(_) = python("torch") else { return };
    let builds = builds("planted");
    let kernel = "lltm_cuda_kernel.cu";
    let folder = program().with_file_name("test-planted");
    fs::create_dir_all(&folder).unwrap();
    for source in
        fs::read_dir("examples/lltm/cuda").unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
    {
        let text = fs::read(&source).unwrap();
        let copy = folder.join(source.file_name().unwrap());
        // A file that is left alone is not compiled again.
        if fs::read(&copy).ok().as_ref() != Some(&text) {
            fs::write(copy, text).unwrap();
        }
    }
    let check = || {
        let mut command = bench("check --emulate --one-failure --module");
        command.arg(folder.join("lltm.py")).env("TORCH_EXTENSIONS_DIR", &builds);
        command
    };
    expect(&mut check(), 0, &["lltm.py: Ok ("]);

    let right = fs::read_to_string(folder.join(kernel)).unwrap();
    let faults: Vec<Planted> =
        serde_json::from_str(include_str!("../../fixtures/modules/tutorial-faults.json")).unwrap();
    assert_eq!(faults.len(), 5);
    for Planted { name, edits } in faults {
        let edited = edits.iter().fold(right.clone(), |text, Edit { old, new }| {
            assert!(text.contains(old), "{name}");
            text.replace(old, new)
        });
        fs::write(folder.join(kernel), edited).unwrap();
        let diagnosis: &[&str] = match name.as_str() {
            "elu-slope-0-at-zero" => &["`d_", "is wrong"],
            "exp-minus-1" => &["is wrong"],
            "fmaxf-in-f64" => &["f64", "is wrong"],
            "nan-at-z-100" => &["found NaN"],
            _ => &["70000x", "invalid configuration"],
        };
        expect(&mut check(), 1, &[&["lltm.py: FAILED at "], diagnosis].concat());
    }
}
