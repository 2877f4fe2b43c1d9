//! Counts against those worked out by hand, and against ratios that Nsight Compute recorded on an RTX A4500.

use super::{Bench, compiled, kernel_text};
use crate::{KernelProfile, Module, Profiling};

fn profile(module: &Module, kernel: &str, threads: u32) -> KernelProfile {
    let mut bench = Bench::new(1, threads).with(&[0f32; 8192]).with(&[0f32; 8192]);
    bench.launch.options.profiling = Profiling::Ptx;
    let outcome = bench.run(module, kernel);
    assert_eq!(outcome.fault, None);
    outcome.trace.unwrap().profile(kernel)
}

#[test]
fn sectors_of_one_warp() {
    let module = compiled("counters.cu");
    // Each has one load and one store. The store of 32 floats takes 4 sectors.
    for (kernel, expected) in
        [("coalesced", [8, 8]), ("shifted", [9, 8]), ("strided", [36, 8]), ("broadcast", [5, 5]), ("vectors", [32, 32])]
    {
        let counters = profile(&module, kernel, 32).counters;
        assert_eq!([counters.global_sectors, counters.ideal_global_sectors], expected, "{kernel}");
        assert_eq!(counters.global_requests, 2);
    }
    let line =
        include_str!("fixtures/counters.cu").lines().position(|line| line.contains("The strided read")).unwrap() + 1;
    let read = profile(&module, "strided", 32).lines.into_iter().find(|found| found.line as usize == line).unwrap();
    assert_eq!((&*read.file, read.counters.global_sectors, read.counters.ideal_global_sectors), ("counters.cu", 32, 4));
}

#[test]
fn the_ratios_that_nsight_compute_recorded() {
    let module = compiled("counters.cu");
    let [unpadded, padded, fields] =
        ["unpadded", "padded", "add_to_each_field"].map(|name| profile(&module, name, 1024).counters);
    assert_eq!(unpadded.shared_wavefronts as f64 / unpadded.ideal_shared_wavefronts as f64, 16.5);
    assert_eq!([padded.shared_wavefronts, padded.ideal_shared_wavefronts, padded.barriers], [64, 64, 32]);
    assert_eq!(fields.global_sectors, 3 * fields.ideal_global_sectors);
}

#[test]
fn lanes_meet_again_after_a_block_that_was_put_last() {
    let body = "setp.lt.u32 %p1, %r0, 8; @%p1 bra rare; common: add.u32 %r1, %r0, 1; ret; rare: add.u32 %r0, %r0, 1; bra common;";
    let counters = profile(&Module::parse(&kernel_text(body)).unwrap(), "test", 32).counters;
    // Four instructions come before the body. Eight lanes take the branch, and run two more.
    assert_eq!([counters.instructions, counters.divergent_branches], [10, 1]);
    assert_eq!(counters.thread_instructions, 7 * 32 + 3 * 8);
}

#[test]
fn wide_shared_accesses_are_served_in_phases() {
    let module = compiled("counters.cu");
    for (kernel, stores, expected) in [
        ("conflict_in_each_quarter", 16, [16, 4]),
        ("quarters_that_repeat", 16, [4, 4]),
        ("neighbours_that_share", 16, [2, 2]),
    ] {
        let counters = profile(&module, kernel, 32).counters;
        assert_eq!(
            [counters.shared_wavefronts - stores, counters.ideal_shared_wavefronts - stores],
            expected,
            "{kernel}"
        );
    }
}
