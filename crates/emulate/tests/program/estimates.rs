//! Counts of machine code, and estimates against the card's peaks. The cases are in `estimates.cu`.

use lltm_emulate::{Card, KernelProfile, Limiter, Profile};

use crate::{built, emulate, expect, scratch};

const H100_CLOCK: f64 = 1.98e9;
const H100_LAUNCH: f64 = 2.5e-6;

#[track_caller]
fn profile(flags: &str, case: &str, code: i32, phrases: &[&str]) -> Profile {
    let folder = scratch();
    let mut command = emulate(&format!("--profile counts.json {flags}"));
    command.current_dir(folder.path()).arg(built("estimates", "-arch=sm_80 -lcublas")).args(case.split(' '));
    expect(&mut command, code, phrases);
    serde_json::from_slice(&std::fs::read(folder.path().join("counts.json")).unwrap()).unwrap()
}

#[track_caller]
fn kernel<'a>(profile: &'a Profile, name: &str) -> &'a KernelProfile {
    profile.kernels.iter().find(|kernel| kernel.name.contains(name)).expect(name)
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64, what: &str) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{what}: {found}, and not {expected}");
}

#[test]
fn machine_code_is_followed_through_unrolling_divergence_and_routines() {
    // The first has the program's own machine code, and the second what a driver makes of its PTX.
    for card in ["a100", "h100"] {
        let profile = profile(&format!("--card {card}"), "counts", 0, &["machine instr.", "occupancy"]);
        let multiply_adds = |name| kernel(&profile, name).estimate.as_ref().unwrap().flops / 64.0;
        assert_eq!(["dot<3>", "dot<64>", "dot<1023>", "diverges"].map(multiply_adds), [3.0, 64.0, 1023.0, 700.0]);
        let instructions = |name| kernel(&profile, name).counters.machine_instructions;
        let [slow, fast] = ["divides<0>", "divides<2>"].map(instructions);
        assert!(slow > fast + 15, "{slow} with the slow path, and {fast} without");
        assert_eq!(kernel(&profile, "neighbouring_words").counters.shared_wavefronts, 4 + 4);
        let spilling = kernel(&profile, "spills");
        let resources = spilling.resources.unwrap();
        assert!(resources.registers <= 32 && resources.local_bytes >= 128 && spilling.counters.local_accesses >= 16);
        assert_eq!(kernel(&profile, "diverges").counters.local_accesses, 0);
    }
}

#[test]
fn each_limit_is_named_and_gives_its_time() {
    let source = include_str!("../fixtures/estimates.cu");
    let line = source.lines().position(|line| line.contains("The conflict")).unwrap() + 1;
    let blame = format!("is limited by shared memory, at estimates.cu:{line} (");
    let phrases = ["estimated for h100, not measured", "has no recordings", "results are not valid", &blame];
    let profile = profile("--card h100 --sample", "limits", 0, &phrases);
    assert_eq!(profile.card, Some(Card::H100));
    // Each scheduler has 16 warps of 256 passes, or else 2 warps.
    let fused = 256.0 * 64.0 / H100_CLOCK;
    for (name, limiter, seconds) in [
        ("copies", Limiter::Dram, f64::from(1 << 30) / (0.92 * 3350e9)),
        ("multiplies<float, 8>", Limiter::Issue, 16.0 * fused),
        ("multiplies<double, 8>", Limiter::DoublePipe, 32.0 * fused),
        ("multiplies<float, 0>", Limiter::TooFewBlocks, 2.0 * fused),
        ("conflicts", Limiter::SharedMemory, 64.0 * 256.0 * 32.0 / H100_CLOCK),
        ("chases", Limiter::Latency, 1000.0 * 392.0 / H100_CLOCK),
        ("is_tiny", Limiter::Launch, 0.0),
    ] {
        let estimate = kernel(&profile, name).estimate.as_ref().unwrap();
        assert_eq!(estimate.limiter, limiter, "{name}");
        assert_near(estimate.estimated_seconds, seconds + H100_LAUNCH, 0.1, name);
    }
}

#[test]
fn a_sample_stands_for_a_grid_with_idle_and_partial_blocks() {
    let [whole, sampled] = ["--unchecked", "--sample"]
        .map(|flag| profile(&format!("--card a100 {flag}"), "overshoots", 0, &["median error on the A100"]));
    let [whole_kernel, sampled_kernel] = [&whole, &sampled].map(|profile| kernel(profile, "smooths"));
    assert!(sampled_kernel.is_sampled && !whole_kernel.is_sampled);
    let [exact, scaled] = [whole_kernel, sampled_kernel].map(|kernel| kernel.counters.global_sectors as f64);
    assert_near(scaled, exact, 0.05, "sectors");
    assert_near(sampled.estimated_seconds(), whole.estimated_seconds(), 0.1, "time");
}

#[test]
fn a_librarys_product_gets_a_roofline_and_no_counts() {
    let estimated = profile("--card h100", "calls_a_library", 0, &["cublasSgemm", "library: roofline only"]);
    assert_near(
        estimated.estimated_seconds(),
        H100_LAUNCH + 512f64.powi(3) / (132.0 * 128.0 * H100_CLOCK),
        1e-9,
        "time",
    );
    assert_eq!(profile("", "calls_a_library", 0, &["No kernel was launched"]).kernels, []);
}

#[test]
fn a_program_with_a_fault_gets_no_time() {
    assert!(profile("--card a6000", "overruns fixed", 0, &["emulated RTX A6000 (sm_86)"]).estimated_seconds() > 0.0);
    let faulty =
        profile("--card a6000", "overruns", 1, &["past the end", "nothing is estimated: a kernel had a fault"]);
    assert!(faulty.failure.as_ref().is_some_and(|cause| cause.contains("past the end")), "{faulty:?}");
    assert_eq!((faulty.card, faulty.estimated_seconds(), faulty.kernels.len()), (None, 0.0, 2));
}

#[test]
fn a_sample_writes_no_findings_that_could_pass_for_a_check() {
    expect(emulate("--sample --json findings.json").arg("true"), 2, &["cannot be used with"]);
}

#[test]
fn a_card_must_be_known_and_agree_with_the_architecture() {
    expect(emulate("--card orin").arg("true"), 2, &["t4, rtx2080ti, a100, a6000, rtx3090, rtx4090, h100"]);
    expect(emulate("--card t4 --arch sm_90").arg("true"), 2, &["cannot be used with"]);
    expect(emulate("--card RTX-3090").arg("true"), 0, &["emulated RTX 3090"]);
}
