//! `profile`.

use std::fs;

use lltm::unstable::gpu::virtual_gpu::{Counters, Profile};

use super::{Kernel, PER_ELEMENT, modern::with_new_h};
use crate::support::{bench, expect};

/// One warp takes 32 columns of one row.
const ONE_WARP: &str = "-b 1 -f 0 -s 32 --config WIDE=32,HIGH=1";

fn saved(mut command: assert_cmd::Command, phrases: &[&str]) -> Profile {
    let file = tempfile::NamedTempFile::new().unwrap();
    expect(command.arg("--json").arg(file.path()), 0, phrases);
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

#[test]
fn counts_are_those_worked_out_by_hand_and_the_waste_is_named() {
    let kernel = Kernel::edited(PER_ELEMENT, &[]);
    let phrases = ["none of them is a time", "times the sectors it needs"];
    let profile = saved(kernel.command(&format!("profile {ONE_WARP}")), &phrases);
    let names: Vec<&str> = profile.kernels.iter().map(|kernel| &*kernel.name).collect();
    assert_eq!(names, ["forward_f32", "gates_f32", "inputs_f32", "parameters_f32"]);
    let of_line = |phrase| {
        let place = kernel.place(phrase);
        let found = profile.kernels[0].lines.iter().find(|found| format!("{}:{}", found.file, found.line) == place);
        found.map(|found| {
            [found.counters.global_requests, found.counters.global_sectors, found.counters.ideal_global_sectors]
        })
    };
    // Each lane reads its own row of the weights, once for each of 3 gates and 32 terms.
    assert_eq!(of_line("gate[g] = fma"), Some([96, 96 * 32, 96 * 4]));
    assert_eq!(of_line("a.new_cell[at] = cell"), Some([1, 4, 4]));
    // Lanes are 16 bytes apart, in each of 4 stores.
    assert_eq!(of_line("a.saved[4 * at + n]"), Some([4, 4 * 16, 4 * 4]));
    let sentence =
        format!("{} reads 8 times the sectors it needs (3072), in forward_f32", kernel.place("gate[g] = fma"));
    expect(&mut kernel.command(&format!("profile {ONE_WARP}")), 0, &[&sentence]);
}

#[test]
fn a_sequence_sums_each_kernels_launches_and_lines_add_up() {
    let profile = saved(bench("profile -b 3 -f 5 -s 8 --steps 4 --plan fused"), &["forward_fused_f32 (4x)"]);
    assert_eq!((&*profile.format, profile.version, profile.kernels.len()), ("lltm-profile", 1, 2));
    for kernel in profile.kernels {
        let mut sum = Counters::default();
        kernel.lines.iter().for_each(|line| sum += line.counters);
        assert_eq!((kernel.launches, kernel.counters), (4, sum));
    }
}

#[test(slow)]
fn the_built_in_kernels_waste_little() {
    for shape in ["", "-b 1", "-b 64 -f 256 -s 512", "--steps 16", "-s 512 --steps 8"] {
        let profile = saved(bench(&format!("profile --unchecked {shape}")), &[]);
        assert_eq!(profile.kernels.iter().map(|kernel| kernel.launches).collect::<Vec<_>>(), [1, 1]);
        for kernel in &profile.kernels {
            let Counters { global_sectors, ideal_global_sectors, shared_wavefronts, ideal_shared_wavefronts, .. } =
                kernel.counters;
            assert!(4 * global_sectors <= 5 * ideal_global_sectors, "{} at {shape}", kernel.name);
            assert!(10 * shared_wavefronts <= 11 * ideal_shared_wavefronts, "{} at {shape}", kernel.name);
        }
        let instructions: u64 = profile.kernels.iter().map(|kernel| kernel.counters.instructions).sum();
        assert!(!shape.is_empty() || instructions <= 430_000, "{instructions}");
    }
}

#[test]
fn the_first_format_opens() {
    let profile = lltm::unstable::report::profile::read("tests/fixtures/profile-v1.json".as_ref()).unwrap();
    assert!(profile.kernels.iter().all(|kernel| kernel.counters.instructions > 0 && !kernel.lines.is_empty()));
}

#[test]
fn a_profile_with_another_version_is_refused_as_a_profile() {
    let folder = tempfile::tempdir().unwrap();
    let mut profile: serde_json::Value = serde_json::from_str(include_str!("../../fixtures/profile-v1.json")).unwrap();
    for (version, cause) in [("99", "version 99 is newer"), ("1.0", "not a profile"), ("\"1\"", "not a profile")] {
        profile["version"] = version.parse().unwrap();
        fs::write(folder.path().join("profile.json"), profile.to_string()).unwrap();
        expect(bench("report profile.json --output page.html").current_dir(&folder), 2, &[cause]);
    }
}

#[test]
fn two_files_stand_side_by_side() {
    let conflicting =
        "__shared__ volatile T spread[32][32]; spread[column][0] = o; a.new_h[at] = tanh(cell) * spread[column][0];";
    let first = Kernel::edited(PER_ELEMENT, &[]);
    let second = with_new_h(conflicting);
    let sentence = format!("{} takes 32 times the shared wavefronts it needs (64)", second.place("spread"));
    let found =
        expect(first.command(&format!("profile {ONE_WARP}")).arg("--versus").arg(&second.path), 0, &[&sentence]).stdout;
    let row =
        |name| found.lines().find_map(|line| line.strip_prefix(name)).unwrap().split_whitespace().collect::<Vec<_>>();
    assert_eq!([row("shared wavefronts"), row("launches")], [&["0", "64"][..], &["4", "4", "1.00"]]);
}

#[test]
fn estimates_say_which_file_is_likely_faster_or_that_they_cannot() {
    let first = Kernel::edited(PER_ELEMENT, &[]);
    let wasteful = with_new_h(
        "T sum = 0; for (int n = 0; n < 9999; ++n) sum = sum * o + cell; a.new_h[at] = sum == T(-7.25) ? 0 : tanh(cell) * o;",
    );
    let command = || first.command(&format!("profile --card a100 {ONE_WARP}"));
    let verdict = format!("{} is likely faster", first.path.display());
    expect(command().arg("--versus").arg(&wasteful.path), 0, &[&verdict, "estimated for a100, not measured"]);
    let saved = first.path.with_file_name("first.json");
    expect(command().arg("--json").arg(&saved), 0, &[]);
    expect(command().arg("--versus").arg(&saved), 0, &["within the model's error"]);
    expect(first.command("profile --card t4").arg("--versus").arg(&saved), 2, &["no estimates for t4"]);

    let page = first.path.with_file_name("page.html");
    expect(bench("report").arg(&saved).arg("-o").arg(&page), 0, &[]);
    let page = fs::read_to_string(page).unwrap();
    assert!(
        ["ceiling: f32", "estimated for a100, not measured", "gate[g] = fma"].iter().all(|part| page.contains(part))
    );
    expect(bench("compare").arg(&saved).arg(&saved), 2, &["not a result file"]);
    let text = fs::read_to_string(&saved).unwrap();
    for (damaged, cause) in
        [(text.replace("\"version\": 1", "\"version\": 2"), "upgrade"), (text.replace("a100", "b100"), "b100")]
    {
        fs::write(&saved, damaged).unwrap();
        expect(command().arg("--versus").arg(&saved), 2, &[cause]);
    }
}

#[test]
fn libtorchs_products_are_in_the_estimate_and_a_sample_says_what_it_is() {
    let command = bench("profile --card h100 --sample -b 512 -f 256 -s 512 --plan library");
    let profile = saved(command, &["library: roofline only", "results are not valid"]);
    let library = profile.kernels.iter().filter(|kernel| kernel.is_library());
    let flops: f64 = library.flat_map(|kernel| &kernel.estimate).map(|estimate| estimate.flops).sum();
    assert_eq!(flops, 3.0 * 2.0 * 512.0 * 768.0 * 1536.0);
    assert!(profile.kernels.iter().any(|kernel| kernel.is_sampled));
}

#[test]
fn any_command_is_profiled_and_keeps_its_exit_code() {
    expect(bench("profile --card t4 --").args(["sh", "-c", "exit 7"]), 7, &["No kernel was launched"]);
    let saved = tempfile::NamedTempFile::with_suffix(".json").unwrap();
    expect(bench("profile --card t4 -b 1 -f 4 -s 4 --json").arg(saved.path()), 0, &[]);
    expect(bench("profile --card t4 --versus").arg(saved.path()).args(["--", "true"]), 0, &["true ran no kernel"]);
    expect(&mut bench("profile -b 3 -- true"), 2, &["cannot be used with"]);
    let kernel = Kernel::edited(PER_ELEMENT, &[]);
    expect(bench("profile --json").arg(&kernel.path).args(["--", "cat"]).arg(&kernel.path), 2, &["would overwrite"]);
}

#[test]
fn a_wrong_file_is_not_counted_and_no_file_is_lost() {
    let kernel = with_new_h("a.new_h[at] = o;");
    assert_eq!(expect(&mut kernel.command("profile"), 1, &["my.cu at 16x32x128 f32", "`new_h` is wrong"]).stdout, "");
    expect(kernel.command("profile").arg("--json").arg(&kernel.path), 2, &["would overwrite"]);
    expect(&mut bench("profile --json /nonexistent/counts.json"), 2, &["cannot write"]);
    assert_eq!(fs::read_to_string(&kernel.path).unwrap(), kernel.text);
}

#[test(slow)]
fn the_manuals_tuning_step_removes_the_conflicts() {
    let original = Kernel::starter(&[]);
    let manual = fs::read_to_string("docs/guides/time-the-lltm.md").unwrap();
    let padded = Kernel::named("padded.cu", original.text.replace("[BACKWARD_SLICES][", "[BACKWARD_SLICES + 1]["));
    let findings = |kernel: &Kernel| {
        let printed = expect(&mut kernel.command("profile"), 0, &[]).stdout;
        printed.lines().filter(|line| line.contains("shared wavefronts it needs")).map(String::from).collect::<Vec<_>>()
    };
    let [finding] = &findings(&original)[..] else { panic!("not one finding") };
    assert!(manual.contains(&finding.replace("my.cu", "first.cu")), "{finding}");
    assert_eq!(findings(&padded), [""; 0]);
}
