//! `tune cuda`, and the winners that later runs use.

use std::{env, fs};

use lltm::unstable::{
    cell::{
        Dtype, Shape,
        cuda::Source,
        op::{Kernels, Tunable},
    },
    gpu::{Target, compile::Compiler},
    report::ClockKind,
    tune::{Event, Outcome, Subject, log, winners},
};

use super::{TINY, saved};
use crate::support::{bench, expect, has_card, on_gpu, on_virtual_gpu, skip};

fn has_nvcc() -> bool {
    Compiler::nvcc().inspect_err(|_| skip("needs nvcc")).is_ok()
}

#[test]
fn only_a_card_ranks_and_stores() {
    if !on_gpu() || !has_nvcc() {
        return;
    }
    let home = tempfile::tempdir().unwrap();
    let mut tune = bench("tune cuda -b 2 -f 3 -s 4 --threads 1 --param FORWARD_PLAN=fused,library --log log");
    let printed = expect(tune.current_dir(&home).env("LLTM_CACHE_DIR", home.path()), 0, &["2 of 2 candidates"]);
    let entries = log::read(&home.path().join("log")).unwrap().entries;
    let has_times = |event: &Event| match event {
        Event::Default(tried) | Event::Candidate(tried) => tried.outcome != Outcome::Verified,
        Event::Final { .. } => true,
    };
    assert!(entries.len() >= 3 && entries.iter().all(|entry| has_times(&entry.event) == has_card()), "{entries:?}");
    let stored = fs::read_dir(home.path().join("tuned")).map_or(0, Iterator::count);
    assert_eq!(stored, usize::from(has_card()));
    assert_eq!(printed.stdout.contains("nothing is ranked"), !has_card(), "{}", printed.stdout);
    assert_eq!(printed.stderr.contains("best so far"), has_card(), "{}", printed.stderr);
    assert!(!printed.stderr.contains("warning"), "the final must have run: {}", printed.stderr);
}

#[test]
fn a_winner_is_used_only_under_the_clocks_by_which_it_held() {
    // This process is the test's own, so it can have a cache of its own.
    if !on_virtual_gpu("") || !has_nvcc() {
        return;
    }
    let home = tempfile::tempdir().unwrap();
    #[allow(unsafe_code)]
    // SAFETY: no other thread of this process is reading the environment.
    unsafe {
        env::set_var("LLTM_CACHE_DIR", home.path())
    };
    let kernels =
        Kernels::Cuda { target: Target::Gpu(0), source: Box::new(Source::built_in()), clock: None, estimated: None };
    let mut key = Tunable { kernels, shape: Shape::new(2, 3, 4), dtype: Dtype::F32 }.key().unwrap();
    key.clock = Some(ClockKind::DeviceWarm.name().into());
    winners::store(&key, &"FORWARD_PLAN=library".parse().unwrap(), &[ClockKind::GraphReplay]).unwrap();
    for (clock, is_used) in [("device-warm", true), ("graph-replay", true), ("wall", false)] {
        let mut command = bench(&format!("cuda {TINY} --clock {clock}"));
        let phrase =
            if is_used { "uses tuned settings" } else { "won by the device-warm clock, and not by --clock wall" };
        let (results, _) = saved(command.env("LLTM_CACHE_DIR", home.path()), 0, &[phrase]);
        assert_eq!(results.records[0].configuration.is_some(), is_used, "{clock}");
    }
}
