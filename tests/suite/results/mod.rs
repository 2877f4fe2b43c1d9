//! Saving, comparing and plotting results.

mod compare;
mod formats;
mod page;
mod sampling;
mod saving;
mod statistics;
mod verdicts;

use std::path::{Path, PathBuf};

use lltm::unstable::report::{Record, Results, json};

const FIXTURE: &str = "tests/fixtures/results-v1.json";
const HOSTILE_NAME: &str = "<script>alert(1)</script>";

fn fixture() -> Results {
    json::read(Path::new(FIXTURE)).unwrap()
}

fn save(results: &Results, folder: &Path, name: &str) -> PathBuf {
    let path = folder.join(name);
    json::write(results, std::fs::File::create(&path).unwrap()).unwrap();
    path
}

fn scale_times(record: &mut Record, factor: f64) {
    record.phases.iter_mut().flat_map(|phase| &mut phase.samples).for_each(|sample| *sample *= factor);
}

fn seeded_runner(cases: u32) -> proptest::test_runner::TestRunner {
    use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::default()))
}
