//! `lltm-bench models` as users run it.

use lltm::unstable::{report::statistics::mean, tensors};

use super::{
    networks::{floats, mobilenet},
    saved_records,
};
use crate::support::{bench, expect, on_gpu, python, succeed};

#[test(slow)]
fn stdout_json_and_the_csv_that_pandas_reads_hold_the_same_figures() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "models --model RESNET18,MobileNetv3,resnet18 --image-size 33 --budget 0.001 --threads 1 \
        --json out.json --csv out.csv";
    let printed = expect(bench(arguments).current_dir(&folder), 0, &["[4/4] ResNet18 (batch 32), about", " left"]);

    let records = saved_records(&folder.path().join("out.json"));
    let lines: Vec<&str> = printed.stdout.lines().collect();
    assert_eq!((records.len(), lines.len()), (4, 20));
    let jobs = [("MobileNetv3", 1), ("MobileNetv3", 32), ("ResNet18", 1), ("ResNet18", 32)];
    for ((record, block), (label, batch)) in records.iter().zip(lines.chunks(5)).zip(jobs) {
        assert_eq!(block[0], format!("********** Model {label} (batch {batch}) **********"));
        assert_eq!((&record.shape, record.threads), (&format!("{batch}x3x33x33"), 1));
        assert!(record.peak_memory_bytes.is_some_and(|bytes| bytes > 1e7));
        assert_eq!(record.phases.iter().map(|phase| phase.samples.len()).collect::<Vec<_>>(), [3; 4]);
        let [forward, backward, inference] = ["forward", "backward", "inference"].map(|it| mean(record.samples(it)));
        let figures = [
            ("Forward Pass", forward),
            ("Backward Pass", backward),
            ("Total", forward + backward),
            ("Inference", inference),
        ];
        for (line, (name, seconds)) in block[1..].iter().zip(figures) {
            let figure = line.strip_prefix(&format!("{name} Time : ")).and_then(|rest| rest.strip_suffix("ms"));
            assert!((figure.unwrap().parse::<f64>().unwrap() - 1e3 * seconds).abs() < 1e-4, "{line}");
        }
    }

    let csv = folder.path().join("out.csv");
    assert!(!std::fs::read_to_string(&csv).unwrap().contains('\r'));
    let Some(mut python) = python("pandas") else { return };
    let read = "import pandas, sys; print(pandas.read_csv(sys.argv[1], index_col=0).to_json(orient='split'))";
    let frame: serde_json::Value = serde_json::from_str(&succeed(python.args(["-c", read]).arg(csv))).unwrap();
    let columns = serde_json::json!([
        "model_names",
        "inference, batch_size: 1",
        "train, batch_size: 1",
        "inference, batch_size: 32",
        "train, batch_size: 32"
    ]);
    assert_eq!((&frame["columns"], &frame["index"]), (&columns, &serde_json::json!([0, 1])));
    for (job, (record, (label, _))) in records.iter().zip(jobs).enumerate() {
        let row = &frame["data"][job / 2];
        assert_eq!(row[0], label);
        for (column, phase) in (1 + 2 * (job % 2)..).zip(["inference", "train"]) {
            assert!((row[column].as_f64().unwrap() - mean(record.samples(phase))).abs() < 1e-9);
        }
    }
}

#[test(slow)]
fn bad_arguments_exit_2_before_anything_is_timed() {
    for (arguments, phrase) in [
        ("--model resnet19", "unknown model `resnet19`: expected all, convnext_tiny,"),
        ("--model resnet18,", "unknown model ``"),
        ("--model absent.pt", "absent.pt: No such file"),
        ("-b 1,0", "whole number from 1"),
        ("-r -1", "whole number from 1"),
        ("-r 9000000000000000", "--runs 9000000000000000 needs about"),
        ("--budget nan", "above 0"),
        ("--input-shape 3,,4", "whole number from 1"),
        ("--input-shape 1,64,64", "takes [batch, 3, height, width]"),
        ("--model densenet121 -b 2 --image-size 28", "too small for densenet121, which needs at least 29x29"),
        ("--model resnet18 -b 1 --image-size 32", "at least 33x33 to train at batch size 1"),
        ("-b 9000000000000000000 --image-size 9000000000000000000", "of memory, and the limit here is"),
        ("--weights w.safetensors", "exactly one built-in model"),
        ("--csv absent/out.csv", "cannot write absent/out.csv"),
        ("--json same.csv --csv ./same.csv", "a file each"),
        ("--json absent/out.json", "cannot write absent/out.json"),
    ] {
        let printed = expect(&mut bench(&format!("models {arguments}")), 2, &[phrase]);
        assert_eq!(printed.stdout, "", "{arguments}");
    }
    expect(&mut bench("models --device 99"), 3, &["99"]);
}

#[test]
fn weights_must_fit_the_model() {
    let folder = tempfile::tempdir().unwrap();
    tensors::write(&folder.path().join("w.safetensors"), &floats(&mobilenet())).unwrap();
    let with = |model| format!("models --model {model} --weights w.safetensors -b 2 --image-size 8 -r 1");
    expect(bench(&with("mobilenet_v3_small")).current_dir(&folder), 0, &["Model MobileNetv3 (batch 2)"]);
    let phrases = ["not a state dict of resnet18", "missing: `bn1.bias`", "surplus: `classifier.0.bias`", " more"];
    expect(bench(&with("resnet18")).current_dir(&folder), 2, &phrases);
}

#[test]
fn models_and_mlp_run_on_the_gpu() {
    if !on_gpu() {
        return;
    }
    let printed = expect(&mut bench("models -c -b 2 --image-size 32 -r 1 --channels-last"), 0, &[]);
    assert_eq!(printed.stdout.matches("Inference Time").count(), 7);
    let printed = expect(&mut bench("mlp -c -n 8 -b 2 -r 2"), 0, &["BACKWARD @ GPU ===> "]);
    assert!(!printed.stdout.contains("skipped"));
}
