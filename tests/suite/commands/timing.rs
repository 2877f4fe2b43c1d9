//! What the commands print when all is well.

use crate::support::{bench, cuda_here, expect, has_card, has_gpu, skip};

/// The line with each number as `N`, after checking that it has three decimals and that no minimum exceeds its average.
fn form_of(line: &str) -> String {
    let word = |word: &str| {
        let Some((least, average)) = word.split_once('/') else { return word.to_owned() };
        assert!([least, average].iter().all(|number| number.split_once('.').unwrap().1.len() == 3), "{line}");
        assert!(least.parse::<f64>().unwrap() <= average.parse().unwrap(), "{line}");
        "N/N".into()
    };
    line.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_implementation_prints_exactly_one_line() {
    for command in ["py --direct", "fused --steps 3", cuda_here()] {
        let caveat = if command.starts_with("cuda") && !has_card() { " (emulated on CPU, not GPU time)" } else { "" };
        let printed = expect(&mut bench(&format!("{command} -b 3 -f 4 -s 5 -r 3")), 0, &[]).stdout;
        assert_eq!(form_of(&printed), format!("Forward: N/N us | Backward N/N us{caveat}\n"));
    }
}

#[test]
fn the_forms_of_argparse_work() {
    let folder = tempfile::tempdir().unwrap();
    // The file is named like a command, and comes before the real one.
    let mut command = bench("--json cpp -b 9 --batch 4 --threads 1 naive --scale=ms -dr2 -s3");
    let printed = expect(command.current_dir(&folder), 0, &[]).stdout;
    assert_eq!(form_of(&printed), "Forward: N/N ms | Backward N/N ms\n");
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.path().join("cpp")).unwrap()).unwrap();
    let record = &saved["records"][0];
    assert_eq!([&record["name"], &record["shape"], &record["dtype"]], ["py", "4x32x3", "f64"]);
    assert_eq!((record["threads"].as_u64(), record["phases"][1]["samples"].as_array().unwrap().len()), (Some(1), 2));
}

#[test]
fn all_shows_no_time_for_emulated_kernels() {
    if has_gpu() {
        return skip("there is a GPU");
    }
    let found = expect(&mut bench("all -b 2,3 -f 4 -s 5 -r 3"), 0, &["2x4x5", "3x4x5", "verified on the emulator"]);
    let rows: Vec<&str> = found.stdout.lines().filter(|row| row.starts_with("cuda") && row.contains("x4x5")).collect();
    assert_eq!(rows.len(), 2, "{}", found.stdout);
    assert!(rows.iter().all(|row| !row.contains(" us") && !row.contains(" ms")), "{}", found.stdout);
}

#[test(slow)]
fn the_whole_suite_passes() {
    expect(&mut bench("check"), 0, &["py: Ok", "cpp: Ok", "cuda: Ok"]);
}

#[test]
fn rounding_that_grows_along_a_sequence_is_no_false_alarm() {
    expect(&mut bench("cpp --steps 1280 -r 1"), 0, &["Forward"]);
}

#[test]
fn check_compares_the_passes_that_are_named() {
    let shown =
        |passes: &str| expect(&mut bench(&format!("check {passes} -v -b 2 -f 3 -s 4 --steps 2")), 0, &["Ok"]).stdout;
    let forward = shown("forward");
    let backward = shown("backward");
    assert!(forward.contains("new_cell") && !forward.contains("d_weights"), "{forward}");
    assert!(backward.contains("d_weights") && !backward.contains("new_cell"), "{backward}");
}

#[test]
fn grad_check_prints_ok() {
    for command in ["py", "cpp --steps 2", "cpp -b 16 -s 128", cuda_here()] {
        assert_eq!(expect(&mut bench(&format!("grad-check {command}")), 0, &[]).stdout, "Ok\n");
    }
}

#[test]
fn doctor_runs_with_no_environment_variables() {
    let mut command = bench("doctor");
    // A bundle finds its host's libtorch through these.
    let kept = std::env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH" && std::env::var("LLTM_BENCH").is_ok());
    expect(command.env_clear().envs(kept), 0, &["libtorch    2.", "kernels     right"]);
}
