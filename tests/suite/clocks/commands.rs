//! `--clock`, throttling and ceilings, through the program.

use lltm::unstable::report::{ClockKind, Results, json};

use crate::support::{bench, cuda_here, expect, has_card, on_gpu};

const TINY: &str = "-b 2 -f 3 -s 4 -r 3";

fn saved(command: &mut assert_cmd::Command, phrases: &[&str]) -> (Results, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let stdout = expect(command.arg("--json").arg(&path), 0, phrases).stdout;
    (json::read(&path).unwrap(), stdout)
}

#[test]
fn the_line_keeps_its_form_and_the_clock_is_named() {
    for kind in &ClockKind::ALL[1..] {
        let command = format!("{} {TINY} --clock {}", cuda_here(), kind.name());
        let (results, stdout) = saved(&mut bench(&command), &[&format!("timed by the {} clock", kind.name())]);
        assert!(stdout.starts_with("Forward: ") && stdout.lines().count() == 1, "{stdout}");
        assert_eq!(stdout.ends_with(" us (emulated on CPU, not GPU time)\n"), !has_card());
        assert_eq!((results.records[0].clock, results.records[0].emulated), (*kind, !has_card()));
        assert_eq!(results.ceilings.len(), usize::from(has_card()));
    }
}

#[test(slow)]
fn every_implementation_is_timed_by_every_clock_on_a_gpu() {
    if !on_gpu() {
        return;
    }
    for kind in ClockKind::ALL {
        for mode in ["", "--direct"] {
            let (results, _) = saved(&mut bench(&format!("all -c {TINY} {mode} --clock {}", kind.name())), &[]);
            for record in &results.records {
                let samples = [record.samples("forward"), record.samples("backward")].concat();
                assert!(samples.len() == 6 && samples.iter().all(|&seconds| seconds > 0.0), "{record:?}");
                let reads_events = kind != ClockKind::Wall;
                assert_eq!(
                    (record.empty_kernel.is_some(), record.phases[0].passes.is_some()),
                    (reads_events, reads_events)
                );
            }
        }
    }
}

#[test]
fn a_device_clock_is_refused_on_the_cpu() {
    expect(&mut bench("cpp --clock device-warm"), 2, &["device-warm", "--cuda"]);
    expect(&mut bench("all --emulate --clock graph-replay"), 2, &["`py` would run on the CPU"]);
    expect(&mut bench("cuda --clock sundial"), 2, &["sundial", "device-flushed"]);
}

#[test]
fn heat_is_flagged_and_idling_is_not() {
    for (reasons, throttled) in [("0x40", true), ("0x1", false)] {
        let mut command = bench(&format!("cuda --emulate {TINY}"));
        let phrases = if throttled { &["was throttled"][..] } else { &[] };
        let record = saved(command.env("LLTM_EMULATED_THROTTLE", reasons), phrases).0.records.remove(0);
        assert_eq!((record.throttled, record.samples("forward").len()), (throttled, 3));
    }
}

#[test]
fn all_has_ceilings_and_a_table_that_fits() {
    let (results, stdout) = saved(&mut bench("all --emulate -b 2,3 -f 3 -s 4 -r 3 --threads 1"), &["%)", "ceilings"]);
    let [ceiling] = &results.ceilings[..] else { panic!("{:?}", results.ceilings) };
    assert_eq!(results.ceiling(&results.records[0]), Some(ceiling));
    assert!(ceiling.flops_per_second > Some(0.0) && ceiling.bytes_per_second > Some(0.0));
    assert!(stdout.lines().all(|line| line.len() <= 110), "{stdout}");
    let count = |phrase| stdout.matches(phrase).count();
    assert_eq!([count("wall clock"), count("verified on the emulator"), count(" both ")], [1, 1, 4], "{stdout}");
}
