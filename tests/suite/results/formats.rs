use std::fs;

use lltm::unstable::report::{
    ClockKind, Phase, Record, Results, csv as csv_file, json, summary,
    table::{Style, Table},
};
use proptest::{collection::vec, option, prelude::*};
use serde_json::{Value, json};

use super::{FIXTURE, HOSTILE_NAME, fixture, seeded_runner};
use crate::support::{bench, expect};

fn as_json(results: &Results) -> String {
    let mut bytes = Vec::new();
    json::write(results, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn as_csv(records: &[Record]) -> Vec<std::collections::HashMap<String, String>> {
    let mut bytes = Vec::new();
    csv_file::write(records, &mut bytes).unwrap();
    csv::Reader::from_reader(&bytes[..]).deserialize().map(Result::unwrap).collect()
}

pub fn any_record() -> impl Strategy<Value = Record> {
    let text = || prop_oneof!["(?s).{0,12}", "py|cpp", "[-=+@,\"\n<&]{1,4}"];
    let amount = || option::of(prop::num::f64::POSITIVE | prop::num::f64::ZERO);
    let samples = vec(prop_oneof![Just(0.0), 0.0..1e-3, 0.0..1e9], 0..12);
    let phase = ("forward|backward", samples, amount(), amount())
        .prop_map(|(name, samples, flops, bytes)| Phase { name, samples, flops, bytes, ..Phase::default() })
        .boxed();
    let clocks = vec![ClockKind::Wall, ClockKind::DeviceWarm, ClockKind::DeviceFlushed, ClockKind::GraphReplay];
    let parts = (text(), "[1-3]x2", option::of(text()), amount(), prop::sample::select(clocks));
    let phases = vec(phase.clone(), 0..3).prop_map(|mut phases| {
        phases.dedup_by_key(|phase| phase.name.clone());
        phases
    });
    (parts, phases, option::of(phase)).prop_map(|((name, shape, skipped, numerical_error, clock), phases, control)| {
        Record { name, shape, skipped, numerical_error, clock, phases, control, ..Record::default() }
    })
}

#[test]
fn version_1_is_read_and_written_as_the_fixture_has_it() {
    let stored: Value = serde_json::from_str(&fs::read_to_string(FIXTURE).unwrap()).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&as_json(&fixture())).unwrap(), stored);
}

#[test]
fn any_results_survive_both_formats_and_no_prefix_is_read() {
    let cases = (vec(any_record(), 0..4), any::<u64>(), any::<prop::sample::Index>());
    let check = |(records, seed, cut): (Vec<Record>, u64, prop::sample::Index)| {
        let results = Results { records, seed, ..fixture() };
        let text = as_json(&results);
        prop_assert_eq!(&json::parse(&text).unwrap(), &results);
        let prefix = &text[..text.floor_char_boundary(1 + cut.index(text.len() - 2))];
        prop_assert!(json::parse(prefix).unwrap_err().contains("cut off"));
        let names = results.records.iter().flat_map(|record| vec![&record.name; record.phases.len().max(1)]);
        let rows = as_csv(&results.records);
        prop_assert_eq!(rows.len(), names.clone().count());
        for (row, name) in rows.iter().zip(names) {
            prop_assert!(row["name"] == *name || row["name"].strip_prefix('\'') == Some(name));
            prop_assert!(!row.values().any(|cell| cell.starts_with(['=', '+', '-', '@'])));
        }
        Ok(())
    };
    seeded_runner(128).run(&cases, check).unwrap();
}

#[test]
fn a_mark_crlf_and_reordered_or_unknown_keys_change_nothing() {
    // A `Value` sorts its keys.
    let mut value: Value = serde_json::from_str(&as_json(&fixture())).unwrap();
    for pointer in ["", "/machine", "/ceilings/0", "/records/0", "/records/0/phases/0"] {
        value.pointer_mut(pointer).unwrap()["added later"] = json!({"any": [1, null]});
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}{value:#}\n").replace('\n', "\r\n")).unwrap();
    assert_eq!(json::read(file.path()).unwrap(), fixture());
}

#[test]
fn a_bad_file_gets_exit_2_and_the_cause() {
    let good = fs::read_to_string(FIXTURE).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let refused = |cause: &str| expect(bench("compare").arg(FIXTURE).arg(file.path()), 2, &[cause]);
    for (content, cause) in [
        ("", "is empty"),
        (&good[..good.len() / 2], "cut off"),
        (r#"{"records": 0, "format_version": 2}"#, "version 2 is newer"),
    ] {
        fs::write(&file, content).unwrap();
        refused(cause);
    }
    file.as_file().set_len(json::MOST_BYTES + 1).unwrap();
    refused("limit of 512 MiB");

    let crowded = Results { records: vec![Record::default(); json::MOST_RECORDS + 1], ..fixture() };
    let mut written = Vec::new();
    assert!(json::write(&crowded, &mut written).unwrap_err().to_string().contains("too many") && written.is_empty());
    for (content, cause) in [
        ("[]".into(), "not a result file"),
        ("{}".into(), "format_version"),
        (r#"{"format_version": 1}"#.into(), "missing field `records`"),
        (good.replacen("[0.0001,", "[-1,", 1), "record 1 (py): `forward` has a sample of -1"),
        (good.replace("\"wall\"", "\"sundial\""), "sundial"),
        (good.replace("backward", "forward"), "two phases are named `forward`"),
        (serde_json::to_string(&crowded).unwrap().replacen('{', r#"{"format_version": 1,"#, 1), "limit is 50000"),
        (good.replacen("\"samples\":", "\"processes\":[1,1000],\"samples\":", 1), "do not add up"),
    ] {
        let error = json::parse(&content).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn csv_has_a_row_for_each_phase_and_skip() {
    let mut records = fixture().records;
    (records[0].name, records[1].name) = ("=1+1".into(), HOSTILE_NAME.into());
    let rows = as_csv(&records);
    let column = |name: &str| rows.iter().map(|row| row[name].as_str()).collect::<Vec<_>>();
    assert_eq!(column("name"), ["'=1+1", "'=1+1", HOSTILE_NAME, HOSTILE_NAME, "cuda", "mine.cu", "resnet18"]);
    assert_eq!(column("median_s"), ["0.0001", "0.0002", "2.5e-5", "5e-5", "", "1e-5", "0.04"]);
    assert_eq!(rows[4]["skipped"], "no GPU");
}

#[test]
fn the_summary_gives_speed_ups_and_shares_of_the_ceiling() {
    let text = summary::table(&fixture()).render(Style::Terminal);
    let row = text.lines().find(|line| line.starts_with("cpp")).unwrap();
    assert!(["25.0 us", "4.00x", "80.0 (80%)", "10.0 (50%)"].iter().all(|cell| row.contains(cell)), "{text}");
    let both = text.lines().find(|line| line.starts_with("cpp") && line.contains("both")).unwrap();
    assert!(both.contains("75.0 us") && both.contains("4.00x"), "{text}");
    assert!(summary::remarks(&fixture()).contains(&"cuda skipped: no GPU".into()));
}

#[test]
fn noise_and_throttling_are_warned_of() {
    let mut record = fixture().records.remove(0);
    assert!(summary::warnings(&record).is_empty());
    record.phases[0].samples = vec![1.0, 3.0, 1.0, 3.0];
    record.throttled = true;
    let warnings = summary::warnings(&record);
    assert!(warnings[0].contains("too noisy") && warnings[1].contains("throttled"), "{warnings:?}");
}

#[test]
fn names_cannot_break_a_table() {
    let mut table = Table::new(["name", "n"]);
    table.row(["a|<b>\n", "10"]);
    assert_eq!(table.render(Style::Terminal), "name      n\na|<b>\\n  10");
    assert_eq!(table.render(Style::Markdown).lines().last(), Some(r"| a\|\<b\>\\n | 10 |"));
}

#[test]
fn a_wide_table_fits_a_terminal_and_keeps_every_number_whole() {
    let mut results = fixture();
    results.records[1].configuration = Some("BACKWARD_DEPTH_BLOCK=128,FORWARD_PLAN=panels,FORWARD_THREADS=2".into());
    results.records.truncate(3);
    let table = summary::table(&results);
    for width in [60, 80, 100] {
        let text = table.render_within(width);
        assert!(text.lines().all(|line| line.chars().count() <= width), "{text}");
        let numbers = table.rows.iter().flatten().filter(|cell| cell.starts_with(|first: char| first.is_ascii_digit()));
        assert!(numbers.chain(&table.header).all(|cell| text.contains(cell)), "{text}");
    }
    assert_eq!(table.render_within(500), table.render(Style::Terminal));
}
