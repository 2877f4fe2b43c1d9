//! Each fault is named, with its kernel, block, thread and line.

use super::{Bench, compiled};
use crate::{Fault, FaultKind, FaultKind::*};

const SOURCE: &str = include_str!("fixtures/faults.cu");

/// Two blocks of one warp, with an input and an output of one element a thread.
fn bench() -> Bench {
    let mut bench = Bench::new(2, 32).with(&[0i32; 64]).with_output::<i32>(64);
    bench.launch.options.time_limit = 0.1;
    bench
}

#[track_caller]
fn is_blamed_on(bench: &Bench, kernel: &str, kind: FaultKind, phrase: &str) {
    let module = compiled("faults.cu");
    let Fault { kind: found, message, .. } =
        bench.run(&module, kernel).fault.unwrap_or_else(|| panic!("{kernel} passed"));
    let line = SOURCE.lines().position(|line| line.ends_with(&format!("// {kernel}"))).unwrap() + 1;
    let has_place =
        message.contains(&format!("in kernel {kernel}, block (")) && message.ends_with(&format!("at faults.cu:{line}"));
    assert!(found == kind && message.contains(phrase) && has_place, "{found:?}, not at line {line}: {message}");
}

#[track_caller]
fn is_blamed(kernel: &str, kind: FaultKind, phrase: &str) {
    is_blamed_on(&bench(), kernel, kind, phrase);
}

#[test]
fn bounds_are_each_allocations_own() {
    is_blamed("overruns_into_the_next", IllegalAddress, "4 bytes past the end of buffer 0 (256 bytes)");
    is_blamed("overruns_a_variable", IllegalAddress, "8 bytes past the end of `buf` (512 bytes)");
    is_blamed("overruns_local_memory", IllegalAddress, "past the end of the thread's local memory");
}

#[test]
fn global_memory_must_be_written_and_not_freed() {
    is_blamed("reads_what_is_unwritten", Uninitialised, "uninitialised global memory: byte 252 of buffer 1");
    let mut bench = bench();
    let input = bench.memory.live()[0].start;
    assert!(bench.memory.free(input));
    is_blamed_on(&bench, "copies", IllegalAddress, "use after free: read of 4 bytes at byte 0 of buffer 0");
}

#[test]
fn an_asynchronous_copy_needs_its_wait_and_then_a_barrier() {
    is_blamed("reads_before_its_wait", Race, "read of byte 0 of shared array `tile` before the wait for its cp.async");
    is_blamed("waits_only_for_its_own_copy", Race, "race in shared memory");
}

#[test]
fn atomics_and_volatile_order_nothing_by_themselves() {
    is_blamed("adds_before_the_zero_is_seen", Race, "this atomic update from the write");
    is_blamed("trusts_volatile_lanes", Race, "race in shared memory");
    is_blamed("adds_with_too_small_a_scope", Race, "this atomic update from the atomic update by block (0, 0, 0)");
    for kernel in ["lacks_a_fence", "fences_only_its_block", "writes_after_its_fence"] {
        is_blamed(kernel, Race, "race in global memory on byte 0 of buffer 0");
    }
}

#[test]
fn waits_that_cannot_end() {
    is_blamed("waits_for_too_many", Deadlock, "barrier 1 waits for 64 threads, and only 32 can arrive");
    is_blamed("waits_for_a_flag", TimeLimit, "still running after 0.1 s (see --time-limit); a deadlock");
    is_blamed("waits_at_two_barriers", Divergence, "waits at another one");
    is_blamed("shuffles_without_a_lane", Divergence, "not every lane in mask 0xffffffff reaches it");
}

#[test]
fn crashes() {
    is_blamed("is_not_launched_cooperatively", Crash, "trap");
    is_blamed("asserts", Assertion, "`a[THREAD] > 0` failed");
    is_blamed("divides_by_zero", Crash, "integer division by zero");
    is_blamed("recurses_for_ever", Crash, "stack overflow");
}

#[test]
fn a_blocks_shared_memory_ends_with_it() {
    let mut bench = bench();
    bench.launch.cluster[0] = 2;
    is_blamed_on(&bench, "reads_a_block_that_has_left", IllegalAddress, "of a block that has ended");
}

#[test]
fn a_launch_can_go_on_from_its_faults() {
    let module = compiled("faults.cu");
    let mut bench = bench();
    bench.launch.options.keeps_going = true;
    let outcome = bench.run(&module, "has_three_faults");
    let kinds: Vec<FaultKind> = outcome.survived.iter().map(|fault| fault.kind).collect();
    assert_eq!((outcome.fault, kinds), (None, vec![IllegalAddress, Misaligned, Race]));
}
