//! `eval` on files that NumPy and safetensors really wrote.

use std::{fs, path::Path};

use crate::support::{bench, cuda_here, expect, python, succeed};

const SCRIPT: &str = "tests/python/eval_files.py";

fn eval(implementation: &str, inputs: &Path, output: &Path) -> assert_cmd::Command {
    let mut command = bench(&format!("eval {implementation}"));
    command.arg("--inputs").arg(inputs).arg("--output").arg(output);
    command
}

#[test(slow)]
fn real_files_are_read_and_the_results_match_pytorch() {
    let Some(mut writer) = python("numpy,safetensors,torch") else { return };
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    succeed(writer.args([SCRIPT, "write"]).arg(folder.path()));

    let good =
        ["plain.npz", "compressed.npz", "fortran.npz", "big-endian.npz", "sequence.safetensors", "forward.safetensors"];
    for (name, implementation) in good.into_iter().zip(["py", "cpp", cuda_here(), "cpp", cuda_here(), "cpp"]) {
        expect(&mut eval(implementation, &at(name), &at(&format!("out-{name}"))), 0, &[]);
    }
    succeed(python("torch").unwrap().args([SCRIPT, "verify"]).arg(folder.path()).args(good));
    expect(bench("check --inputs").arg(at("fortran.npz")), 0, &["cuda: Ok"]);
    expect(&mut eval("cpp -d", &at("mixed.npz"), &at("out.npz")), 0, &[]);
    expect(&mut eval("cpp", &at("misspelt.npz"), &at("out.npz")), 0, &["ignored: `grad_new_h`", "no `grad_h`"]);

    for name in ["compressed.npz", "sequence.safetensors"] {
        let whole = fs::read(at(name)).unwrap();
        fs::write(at(&format!("cut-{name}")), &whole[..whole.len() - 30]).unwrap();
    }
    fs::write(at("empty.npz"), "").unwrap();
    fs::write(at("kept.npz"), "earlier results").unwrap();
    for (name, cause) in [
        ("missing-key.npz", "no `old_cell`"),
        ("wrong-shape.npz", "`weights` has shape [9, 15]; expected [15, 9]"),
        ("wrong-gradient.npz", "`grad_h` has shape"),
        ("integers.npz", "`input` is Int64"),
        ("cut-compressed.npz", "cut off"),
        ("cut-sequence.safetensors", "cut off"),
        ("empty.npz", "empty"),
        ("absent.npz", "No such file"),
        ("mixed.npz", "like `input`"),
        ("prefixed.npz", "its keys are `module.input`, `module.weights`"),
        ("positional.npz", "its keys are `arr_0`, `arr_1`"),
        ("inputs.pt", "safetensors.torch.save_file"),
        ("inputs.npy", "numpy.savez"),
        ("inputs.txt", ".safetensors or .npz"),
    ] {
        expect(&mut eval("cpp", &at(name), &at("kept.npz")), 2, &[name, cause]);
    }
    assert_eq!(fs::read_to_string(at("kept.npz")).unwrap(), "earlier results");
    expect(&mut eval("cpp", &at("plain.npz"), &at("plain.npz")), 2, &["would overwrite"]);
    expect(&mut eval("resnet", &at("plain.npz"), &at("out.npz")), 2, &["resnet18", "cpp"]);
}
