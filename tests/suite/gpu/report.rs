//! What `scripts/gpu-report` asks of a card, seen through stand-ins for the bundle's programs.

use std::{fs, os::unix::fs::symlink, path::Path};

use crate::support::expect;

const SHAPES: [&str; 5] =
    ["-b 16 -f 32 -s 128", "-b 1 -f 32 -s 128", "-b 64 -f 256 -s 512", "-b 256 -f 1024 -s 1024", "-s 128 --steps 128"];

#[test]
fn timings_come_first_at_every_shape_and_every_step_has_its_time() {
    let folder = tempfile::tempdir().unwrap();
    let (root, bundle) = (folder.path(), folder.path().join("gpu-bundle"));
    fs::create_dir(&bundle).and_then(|()| fs::create_dir(root.join("scripts"))).unwrap();
    fs::copy("scripts/gpu-report", root.join("scripts/gpu-report")).unwrap();
    fs::write(bundle.join("version"), "test").unwrap();
    for program in ["lltm-bench", "suite", "peers", "kernels", "python", "compute-sanitizer", "nvidia-smi"] {
        symlink(Path::new("/bin/echo"), bundle.join(program)).unwrap();
    }
    let mut pack = assert_cmd::Command::new("tar");
    expect(pack.current_dir(&bundle).args("-caf programs.tar.xz lltm-bench suite peers kernels".split(' ')), 0, &[]);
    let mut report = assert_cmd::Command::new("bash");
    report.current_dir(root).args(["scripts/gpu-report", "out"]).env("LLTM_PYTHON", bundle.join("python"));
    let summary = expect(report.env("PATH", format!("{}:/usr/bin:/bin", bundle.display())), 0, &[]).stdout;
    assert!(!summary.contains("skipped"), "{summary}");

    let log = fs::read_to_string(root.join("out/log.txt")).unwrap();
    let steps: Vec<(&str, &str)> = log.split("\n===== ").filter_map(|step| step.split_once(", until ")).collect();
    let printed = |name: &str| steps.iter().find(|step| step.0 == name).unwrap_or_else(|| panic!("no {name}")).1;
    for (place, clock) in ["wall", "device-warm", "device-flushed", "graph-replay"].into_iter().enumerate() {
        assert_eq!(steps[1 + place].0, clock);
        assert!(SHAPES.iter().all(|shape| printed(clock).contains(&format!("{shape} --json"))), "{}", printed(clock));
    }
    for (step, phrase) in [
        ("sequences-f32", "-b 256 -f 1024 -s 1024 --steps 16"),
        ("peers-bf16", "--dtype bf16"),
        ("models", "models -c"),
        ("own-kernel", "--kernel tests/"),
        ("faults", "gpu::faults"),
        ("memcheck-f32", "cuda -r 1 -b 3"),
        ("racecheck-f32", "cuda -r 1 -b 3"),
    ] {
        assert!(printed(step).contains(phrase), "{}", printed(step));
    }
    assert!(steps.last().unwrap().1.starts_with("570 s"), "{:?}", steps.last());
}
