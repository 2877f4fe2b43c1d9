//! The rules of a verdict, on made-up and recorded times.

use lltm::unstable::report::{
    Phase, Record, Results,
    compare::{Change, Doubt, Thresholds, Verdict, compare, in_turns},
};
use rand::{RngExt, SeedableRng};

use super::{fixture, save, seeded_runner};
use crate::support::{bench, expect};

fn record(work: f64, control: f64) -> Record {
    let phase = |name: &str, seconds: f64| {
        let samples = (0..100).map(|run| seconds * (1.0 + f64::from(run % 3) / 1000.0)).collect();
        Phase { name: name.into(), samples, ..Phase::default() }
    };
    let phases = vec![phase("forward", work)];
    let control = Some(phase("control", control));
    Record { name: "cpp".into(), threads: 2, phases, control, ..Record::default() }
}

fn of_processes(times: [f64; 5]) -> Record {
    let mut all = record(times[0], 1.0);
    times[1..].iter().for_each(|&time| all.absorb(record(time, 1.0)));
    all
}

fn file(record: Record) -> Results {
    Results { records: vec![record], ..fixture() }
}

fn change(old: Record, new: Record) -> Change {
    compare(&file(old), &file(new), &Thresholds::default()).unwrap().timings[0].change
}

fn outcome(old: Record, new: Record) -> Result<Verdict, Doubt> {
    let change = change(old, new);
    change.doubt.map_or(Ok(change.verdict), Err)
}

#[test]
fn one_process_shows_only_a_large_change() {
    let found = [0.6, 1.0001, 1.15, 1.5].map(|time| outcome(record(1.0, 1.0), record(time, 1.0)));
    assert_eq!(found, [Ok(Verdict::Faster), Ok(Verdict::Same), Err(Doubt::OneProcess), Ok(Verdict::Slower)]);
    let mut once = record(9.0, 1.0);
    once.phases[0].samples.truncate(1);
    assert_eq!(outcome(record(1.0, 1.0), once), Err(Doubt::FewRuns));
}

#[test]
fn several_processes_are_judged_by_their_spread() {
    let steady = |time: f64| of_processes([1.0, 1.01, 0.99, 1.02, 0.98].map(|factor| factor * time));
    assert_eq!(outcome(steady(1.0), steady(1.15)), Ok(Verdict::Slower));
    assert_eq!(outcome(steady(1.0), steady(1.02)), Ok(Verdict::Same));
    assert_eq!(outcome(steady(1.0), of_processes([0.9, 1.5, 2.5, 1.0, 2.0])), Err(Doubt::Noise));
}

#[test]
fn a_disturbance_of_most_of_a_run_is_no_regression() {
    let mut disturbed = record(1.0, 1.0);
    disturbed.phases[0].samples[..70].iter_mut().for_each(|sample| *sample *= 1.6);
    assert_eq!(outcome(record(1.0, 1.0), disturbed), Ok(Verdict::Same));
}

#[test]
fn drift_never_makes_a_verdict_or_reverses_one() {
    let check = |(work, drift): (f64, f64)| {
        let [steady, drifted] = [0.0, drift].map(|drift| change(record(1.0, 1.0), record(work.exp(), drift.exp())));
        assert!([steady.verdict, Verdict::Unclear].contains(&drifted.verdict));
        assert!(drifted.interval[0] <= steady.interval[0] && drifted.interval[1] >= steady.interval[1]);
        Ok(())
    };
    seeded_runner(500).run(&(-1.5..1.5, -1.5..1.5), check).unwrap();
    for (work, drift) in [(1.5, 1.5), (1.0001, 0.7), (335.0, 100.0)] {
        assert_eq!(outcome(record(1.0, 1.0), record(work, drift)), Err(Doubt::Drift));
    }
}

#[test]
fn a_second_control_narrows_the_doubt_only_if_both_records_have_it() {
    let with_product =
        |work, layer, product| Record { product_control: record(1.0, product).control, ..record(work, layer) };
    let old = || with_product(1.0, 1.0, 1.0);
    assert_eq!(outcome(old(), with_product(1.5, 1.15, 1.15)), Ok(Verdict::Slower));
    assert_eq!(outcome(record(1.0, 1.0), with_product(1.5, 1.15, 1.15)), Err(Doubt::Drift));
    assert_eq!(outcome(old(), with_product(1.4, 1.0, 1.5)), Err(Doubt::Drift));
    assert_eq!(outcome(old(), with_product(1.0001, 0.7, 0.7)), Err(Doubt::Drift));
}

#[test]
fn a_control_of_other_work_or_another_library_shows_no_drift() {
    let mut other_work = record(1.5, 1.5);
    other_work.control.as_mut().unwrap().name = "other work".into();
    assert_eq!(outcome(record(1.0, 1.0), other_work), Ok(Verdict::Slower));
    let old = file(record(1.0, 1.0));
    let mut new = file(record(1.5, 1.5));
    new.versions.insert("libtorch".into(), "3.0".into());
    assert_eq!(compare(&old, &new, &Thresholds::default()).unwrap().count(Verdict::Slower), 1);
}

#[test]
fn shared_cores_leave_a_verdict_only_to_one_thread_and_a_larger_change() {
    let shared = |time, threads| {
        let busy = |record| Record { threads, core_wait: Some(0.5), ..record };
        outcome(Record { threads, ..record(1.0, 1.0) }, busy(record(time, 1.0)))
    };
    assert_eq!([shared(50.0, 2), shared(2.0, 1)], [Err(Doubt::SharedCores); 2]);
    assert_eq!(shared(3.0, 1), Ok(Verdict::Slower));
    assert_eq!(outcome(record(1.0, 1.0), Record { throttled: true, ..record(2.0, 1.0) }), Err(Doubt::Throttled));
}

#[test]
fn rounds_in_turns_show_a_small_change_while_the_machine_varies_twofold() {
    for seed in 0..10 {
        let mut random = rand_pcg::Pcg64::seed_from_u64(seed);
        let machine: Vec<f64> = (0..1000).map(|_| random.random_range(1.0..2.0)).collect();
        let mut timed = |time: f64| {
            let mut record = record(time, 1.0);
            record.phases[0].samples =
                machine.iter().map(|pace| time * pace * random.random_range(0.97..1.03)).collect();
            record
        };
        let verdicts = [0.95, 1.0, 1.05].map(|time| {
            let pair = [timed(1.0), Record { versus: Some("cpp".into()), ..timed(time) }];
            in_turns(&pair, 0.02).timings[0].change.verdict
        });
        assert_eq!(verdicts, [Verdict::Faster, Verdict::Same, Verdict::Slower]);
    }
}

#[test]
fn two_recorded_runs_of_one_binary_have_no_regression() {
    let found =
        expect(&mut bench("compare tests/fixtures/same-old.json tests/fixtures/same-new.json"), 0, &["unclear"]);
    assert!(!found.stdout.contains("faster") && !found.stdout.contains("slower"), "{}", found.stdout);
}

#[test]
fn a_stalled_run_is_unclear_and_the_table_and_the_page_say_why() {
    let folder = tempfile::tempdir().unwrap();
    save(&file(record(31.6e-6, 1e-5)), folder.path(), "old.json");
    save(&file(record(10.6e-3, 417e-5)), folder.path(), "new.json");
    let phrases = ["335", "unclear", "warning: ", "417 times as long", "--versus"];
    expect(bench("compare old.json new.json").current_dir(&folder), 2, &phrases);
    expect(bench("report old.json new.json -o page.html").current_dir(&folder), 0, &[]);
    let page = std::fs::read_to_string(folder.path().join("page.html")).unwrap();
    let first_section = page.split("<h2").nth(1).unwrap();
    assert!(phrases.iter().all(|phrase| first_section.contains(phrase)), "{first_section}");
}
