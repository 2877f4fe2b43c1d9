//! `--model FILE.pt` and `FILE.pt2`.

use super::saved_records;
use crate::support::{bench, expect, python, succeed};

#[test(slow)]
fn users_modules_are_timed_and_their_failures_explained() {
    let Some(mut python) = python("numpy,torch") else { return };
    let folder = tempfile::tempdir().unwrap();
    succeed(python.arg("tests/python/models_scripts.py").arg(folder.path()));
    let run = |arguments: &str, code, phrases: &[&str]| {
        expect(bench(&format!("models -b 2 -r 2 --threads 1 {arguments}")).current_dir(&folder), code, phrases)
    };

    let modes = ["training True gradients True channel stride 1", "training False gradients False channel stride 1"];
    let printed = run("--model heads.pt --input-shape 2x6x6 --channels-last", 0, &modes);
    assert!(printed.stdout.starts_with("********** Model heads.pt (batch 2) **********\n"));
    assert_eq!(printed.stdout.lines().count(), 5, "what the module prints goes to stderr");

    run("--model greedy.pt,state.pt,detached.pt,linear.pt,frozen.pt --input-shape 5 --json o.json", 2, &["3 of 5"]);
    let records = saved_records(&folder.path().join("o.json"));
    for (record, cause) in records.iter().zip(["allocate memory", "torch.jit.save", "has a gradient"]) {
        let found = record.failed.as_ref().unwrap();
        assert!(found.contains(cause) && !found.contains('\n'), "{found}");
    }
    for (record, name) in [(&records[3], "linear.pt"), (&records[4], "frozen.pt")] {
        assert_eq!((&*record.name, &*record.shape, record.samples("backward").len()), (name, "2x5", 2));
    }

    run("--model linear.pt --input-shape 4", 2, &["input of [2, 4]", "--input-shape", "cannot be multiplied"]);

    run("--model tokens.pt --inputs positional.npz", 0, &["tokens.pt (batch 2)"]);
    run("--model tokens.pt --inputs misnamed.npz", 2, &["keys are `ids`, `mask`", "takes `tokens`, `mask`"]);
    run("--model tokens.pt2", 2, &["failed on [2, 6] and [2, 6]", "dynamic"]);
    let own_batch = "models -r 2 --threads 1 --model tokens.pt,tokens.pt2 --inputs named.npz --json o.json";
    expect(bench(own_batch).current_dir(&folder), 0, &["tokens.pt (batch 3)", "tokens.pt2 (batch 3)"]);
    for record in saved_records(&folder.path().join("o.json")) {
        assert_eq!((&*record.shape, record.samples("inference").len()), ("3x6", 2));
    }
}
