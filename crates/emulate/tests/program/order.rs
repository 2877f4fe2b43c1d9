//! Faults between launches, and in the host's code. The cases are in `order.cu`.

use std::{collections::BTreeSet, fmt::Write, path::PathBuf};

use crate::{built, emulate, expect};

pub fn program() -> PathBuf {
    built("order", "-arch=sm_90")
}

#[track_caller]
fn passes(flags: &str, arguments: &[&str]) {
    let printed = expect(emulate(&format!("--strict {flags}")).arg(program()).args(arguments), 0, &["passed"]);
    assert_eq!(printed.stderr.lines().count(), 1, "{}", printed.stderr);
}

/// The case gives this code and these words, and its twin gives no finding.
#[track_caller]
fn finds(case: &str, code: i32, phrases: &[&str]) {
    expect(emulate("").arg(program()).arg(case), code, phrases);
    passes("", &[case, "fixed"]);
}

/// `order.cu:12`, for the only line that has the text.
fn line_of(text: &str) -> String {
    let lines = include_str!("../fixtures/order.cu").lines().zip(1..).filter(|(line, _)| line.contains(text));
    let [(_, number)] = lines.collect::<Vec<_>>()[..] else { panic!("not one line has `{text}`") };
    format!("order.cu:{number}")
}

#[test]
fn a_missing_wait_between_streams_is_a_race() {
    let earlier = format!("after the write by kernel produce on stream 1, at {}", line_of("void produce"));
    let later = format!("in kernel consume on stream 2, at {}", line_of("void consume"));
    finds("no_event_wait", 1, &[&earlier, &later, "stream 2 must wait for stream 1", "3 times", "passed"]);
    finds("copy_overtakes_kernel", 1, &["in cudaMemcpy on the default stream", "kernel produce on stream 1"]);
    finds("fill_does_not_block", 1, &["write by cudaMemset on the default stream", &line_of("(values, 1, BYTES")]);
    finds("free_on_another_stream", 1, &["in cudaFreeAsync on stream 1", "kernel produce on stream 2"]);
    finds("pageable_copy_does_not_block", 1, &["write by cudaMemcpy on the default stream", "in kernel consume"]);
    finds("copy_overlaps_itself", 1, &["its source and destination share 60 bytes"]);
    passes("", &["streams_share_harmlessly"]);
    passes("", &["one_graph_on_two_streams"]);
    passes("--unchecked", &["no_event_wait"]);
}

#[test]
fn the_host_must_wait_for_memory_that_it_shares() {
    let place = format!("in host code, at {}", line_of("pinned[1] == 7"));
    finds("pinned_read_too_soon", 1, &["byte 4 of pinned host memory", "read by the host", "cudaMemcpyAsync", &place]);
    finds("pinned_refilled_too_soon", 1, &["write by the host after the read by cudaMemcpyAsync", "passed"]);
    finds("managed_read_too_soon", 1, &["a managed allocation", "kernel produce", "passed"]);
}

#[test]
fn a_flag_orders_only_those_who_can_read_it() {
    finds("polls_another_flag", 1, &["after the write by kernel hand_over", "in kernel take_over"]);
    finds("host_reads_beside_a_counter", 1, &["read by the host", "kernel hand_over"]);
    passes("--time-limit 5", &["kernel_waits_for_the_host"]);
}

#[test]
fn a_launch_that_may_start_early_must_wait_by_itself() {
    finds("early_start", 1, &["in kernel follow", "kernel lead", "cudaGridDependencySynchronize"]);
    passes("", &["early_start_with_no_trigger"]);
}

#[test]
fn graphs_are_judged_by_their_edges_and_the_memory_of_each_replay() {
    finds("graph_branches", 1, &["race", "branch 2 of a graph on stream 1"]);
    finds("graph_launches_on_freed_memory", 1, &["use-after-free", "consume"]);
    finds("graph_copies_freed_memory", 1, &["use-after-free", "freed after the graph was made", "cudaMemcpyAsync"]);
    finds(
        "escapes_capture",
        0,
        &["warning: kernel produce runs at once on the default stream", "left out of the graph"],
    );
}

#[test]
fn the_host_may_not_touch_device_memory() {
    let place = line_of("values[2]");
    finds("host_reads_device_memory", 1, &["host of byte 8 of an allocation", &place, "allocated at cases.h:"]);
    passes("", &["keeps_its_own_handler"]);
}

#[test]
fn a_child_that_was_forked_after_initialisation_has_no_device() {
    finds("forks", 0, &["passed"]);
}

#[test]
fn unwritten_bytes_that_reach_the_host_are_a_warning() {
    let phrases = ["warning: 4 of the 128 bytes that are copied to the host were never written, from byte 124"];
    finds("copies_out_unwritten_bytes", 0, &phrases);
    passes("", &["copies_out_padding"]);
}

#[test]
fn an_error_that_is_never_read_is_a_fault() {
    finds("too_many_threads", 1, &["cudaErrorInvalidConfiguration", "kernel produce has blocks of [2048, 1, 1]"]);
    finds("no_blocks", 1, &["never read", "a grid of [0, 1, 1]", &line_of("<<<blocks, threads>>>")]);
    if cfg!(target_arch = "x86_64") {
        finds("copy_too_long", 1, &["cudaMemcpy failed", "ends 128 bytes past an allocation of 128"]);
        finds("frees_twice", 1, &["cudaFree failed", "freed already"]);
        let optimised = built("order", "-gencode=arch=compute_90,code=compute_90 -O3");
        expect(emulate("").arg(&optimised).arg("copy_too_long"), 1, &["cudaMemcpy failed"]);
        expect(emulate("").arg(&optimised).args(["copy_too_long", "fixed"]), 0, &["code 1"]);
    }
    expect(emulate("--arch sm_80").arg(program()).arg("no_blocks"), 1, &["never read", "has no code for sm_80"]);
}

#[test]
fn registers_limit_a_launch_whether_there_is_machine_code_or_not() {
    passes("", &["counts_registers"]);
    let only_ptx = built("order", "-gencode=arch=compute_90,code=compute_90 -O3");
    expect(emulate("").arg(only_ptx).arg("counts_registers"), 0, &["passed"]);
}

#[test]
fn a_leak_is_a_warning() {
    finds("leaks_at_reset", 0, &["warning: leak: 128 bytes in 1 allocation", &line_of("OK(cudaMalloc(&values")]);
    finds("leaks_at_exit", 0, &["warning: leak: 1048576 bytes", &line_of("&owner.memory")]);
}

#[test]
fn another_devices_memory_is_named_as_that() {
    expect(emulate("--devices 2").arg(program()).arg("launches_on_another_device"), 1, &["device 1"]);
    passes("--devices 2", &["launches_on_another_device", "fixed"]);
}

#[test]
fn two_hundred_thousand_launches_do_not_grow() {
    passes("", &["does_not_grow"]);
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Verb {
    Read,
    Write,
    Record,
    Wait,
    SynchroniseStream,
    SynchroniseEvent,
    SynchroniseDevice,
}

struct Step {
    verb: Verb,
    stream: usize,
    /// A word or an event.
    other: usize,
}

fn random_step(random: &mut fastrand::Rng) -> Step {
    let verb = match random.usize(..32) {
        0..8 => Verb::Read,
        8..15 => Verb::Write,
        15..21 => Verb::Record,
        21..27 => Verb::Wait,
        27..29 => Verb::SynchroniseStream,
        29..31 => Verb::SynchroniseEvent,
        _ => Verb::SynchroniseDevice,
    };
    Step { verb, stream: random.usize(..5), other: random.usize(..3) }
}

/// The launches that race with an earlier one, from the set of all steps that come before each.
fn racing_launches(script: &[Step]) -> BTreeSet<usize> {
    let is_on_stream = |step: &Step| !matches!(step.verb, Verb::SynchroniseEvent | Verb::SynchroniseDevice);
    let is_launch = |step: &Step| matches!(step.verb, Verb::Read | Verb::Write);
    let mut before: Vec<BTreeSet<usize>> = Vec::new();
    let mut racing = BTreeSet::new();
    for (index, step) in script.iter().enumerate() {
        let recording = script[..index].iter().rposition(|old| old.verb == Verb::Record && old.other == step.other);
        let follows = |earlier: usize| {
            let old = &script[earlier];
            let streams = [old.stream.min(step.stream), old.stream.max(step.stream)];
            matches!(old.verb, Verb::SynchroniseStream | Verb::SynchroniseEvent | Verb::SynchroniseDevice)
                || step.verb == Verb::SynchroniseDevice
                || matches!(step.verb, Verb::Wait | Verb::SynchroniseEvent) && recording == Some(earlier)
                || is_on_stream(step) && (old.stream == step.stream || matches!(streams, [0, 1 | 2]))
        };
        let direct = (0..index).filter(|&earlier| follows(earlier));
        let all: BTreeSet<usize> =
            direct.flat_map(|earlier| before[earlier].iter().copied().chain([earlier])).collect();
        let conflicts =
            |old: &Step| is_launch(old) && old.other == step.other && [old.verb, step.verb].contains(&Verb::Write);
        if is_launch(step) && (0..index).any(|earlier| conflicts(&script[earlier]) && !all.contains(&earlier)) {
            racing.insert(index);
        }
        before.push(all);
    }
    racing
}

#[test]
fn random_programs_race_where_a_plain_model_says() {
    let mut random = fastrand::Rng::with_seed(23);
    let mut random_script = || (0..random.usize(4..=24)).map(|_| random_step(&mut random)).collect::<Vec<_>>();
    let scripts: Vec<Vec<Step>> = (0..200).map(|_| random_script()).collect();
    let texts = scripts.iter().map(|script| {
        script.iter().fold(String::new(), |mut text, Step { verb, stream, other }| {
            write!(text, "{verb:?} {stream} {other} ").unwrap();
            text
        })
    });
    let texts: Vec<String> = texts.collect();
    let mut command = emulate("");
    command.args(["sh", "-c", r#"for script; do echo $script | "$0" scripted 2>&1; done"#]).arg(program()).args(&texts);
    let printed = expect(&mut command, 1, &[]).stdout;
    let reports: Vec<&str> = printed.split_terminator("passed\n").collect();
    assert_eq!(reports.len(), scripts.len());
    for ((script, text), report) in scripts.iter().zip(&texts).zip(reports) {
        let steps =
            report.lines().filter_map(|line| line.strip_prefix("  in kernel step<")?.split('>').next()?.parse().ok());
        assert_eq!(steps.collect::<BTreeSet<usize>>(), racing_launches(script), "{text}\n{report}");
    }
    let clean = scripts.iter().filter(|script| racing_launches(script).is_empty()).count();
    assert!((20..180).contains(&clean), "{clean} programs have no race");
}
