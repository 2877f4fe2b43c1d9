use std::{fs, process::Command};

use lltm::unstable::report::{
    Results,
    compare::{Thresholds, compare},
    html::{self, Source},
};
use proptest::{collection::vec, prop_assert};

use super::{FIXTURE, HOSTILE_NAME, fixture, formats::any_record, save, scale_times, seeded_runner};
use crate::support::{bench, expect, program};

fn page(files: impl IntoIterator<Item = Results>) -> String {
    let sources: Vec<_> = files.into_iter().map(|results| Source { name: HOSTILE_NAME.into(), results }).collect();
    html::page(&html::sections(&sources).unwrap())
}

/// The fixture, with a larger shape at which `cpp` loses.
fn sweep() -> Results {
    let mut results = fixture();
    for (index, factor) in [(0, 10.0), (1, 80.0)] {
        let mut record = results.records[index].clone();
        record.shape = "256x512x512".into();
        record.phases.iter_mut().for_each(|phase| phase.flops = Some(1e8));
        scale_times(&mut record, factor);
        results.records.insert(2, record);
    }
    results
}

#[test]
fn the_page_has_every_plot_and_needs_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("page.html");
    expect(bench("report --output").arg(&output).arg(save(&sweep(), folder.path(), "sweep.json")), 0, &[]);
    let text = fs::read_to_string(output).unwrap();
    let sections: Vec<&str> = text.split("<h2").skip(1).collect();
    let phrases = ["4.00x", "25.0 us", "py overtakes cpp between 16x32x128 and 256x512x512", "100 GFLOP/s", "3.00e-7"];
    for (index, phrase) in phrases.into_iter().enumerate() {
        assert!(sections[index].contains("<svg") && sections[index].contains(phrase), "no plot with {phrase}");
    }
    assert!(sections[0].contains("forward and backward: speed-up"));
    assert!(!["<script", "<link", "src=", "url("].iter().any(|reference| text.contains(reference)));
}

#[test]
fn the_baseline_may_be_in_another_file_but_not_on_another_machine() {
    let only = |index: usize| Results { records: vec![fixture().records.remove(index)], ..fixture() };
    assert!(page([only(0), only(1)]).contains("4.00x"));
    let mut elsewhere = only(1);
    elsewhere.machine.cores = 64;
    assert!(!page([only(0), elsewhere]).contains("4.00x"));
}

#[test]
fn names_stay_text() {
    let mut results = sweep();
    results.command.push(HOSTILE_NAME.into());
    results.machine.cpu = HOSTILE_NAME.into();
    for record in results.records.iter_mut().filter(|record| record.name != "py") {
        record.name = HOSTILE_NAME.into();
        record.phases.iter_mut().skip(1).for_each(|phase| phase.name = HOSTILE_NAME.into());
    }
    let text = page([results.clone(), results]);
    assert!(!text.contains("<script") && text.contains("&lt;script&gt;alert(1)"));
}

#[test]
fn any_records_can_be_plotted_and_are_no_regression_on_themselves() {
    let check = |records| {
        let results = Results { records, ..fixture() };
        prop_assert!(compare(&results, &results, &Thresholds::default()).unwrap().regressions() == 0);
        prop_assert!(!page([results]).contains("NaN"));
        Ok(())
    };
    seeded_runner(64).run(&vec(any_record(), 0..12), check).unwrap();
}

#[test]
fn a_failed_write_leaves_the_old_file_whole() {
    let folder = tempfile::tempdir().unwrap();
    let output = save(&fixture(), folder.path(), "old");
    let before = fs::read(&output).unwrap();
    expect(bench("report --output").arg(&output).arg(&output), 2, &["would overwrite"]);
    // A limit on file size fails a write half-way, as a full disk does.
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 1; exec \"$@\"", "sh"]).arg(program());
    limited.args(["report", FIXTURE, "--output"]).arg(&output);
    expect(&mut limited.into(), 2, &["cannot write"]);
    assert_eq!(fs::read(&output).unwrap(), before);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
