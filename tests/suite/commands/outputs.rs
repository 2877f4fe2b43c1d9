//! No output replaces a file of the user's.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use crate::support::{bench, expect};

/// A command; its flags that read the file `IN`, each with what it needs; and its flags that write.
struct Row {
    command: &'static str,
    inputs: Vec<&'static str>,
    outputs: &'static [&'static str],
}

const PYTHON: [&str; 4] =
    ["--module IN", "--module IN:Name", "--module m.py --reference IN", "--module m.py --python IN"];
const CONTENTS: &str = "the user's work";

fn rows() -> Vec<Row> {
    let row = |command, inputs: &[&[&'static str]], outputs| Row { command, inputs: inputs.concat(), outputs };
    let mut rows =
        Vec::from(["py", "cpp", "cuda"].map(|name| row(name, &[&["--kernel IN"], &PYTHON], &["--json", "--csv"])));
    rows.extend([
        row("all", &[&["--kernel IN", "--versus IN"], &PYTHON], &["--json", "--csv"]),
        row("check", &[&["--kernel IN", "--inputs IN"], &PYTHON], &["--save-failure", "--json"]),
        row(
            "eval",
            &[&["cpp --inputs IN", "cuda --inputs a.npz --kernel IN", "resnet18 --inputs a.npz --weights IN"]],
            &["--output"],
        ),
        row("models", &[&["--model IN", "--model resnet18,IN", "--inputs IN", "--weights IN"]], &["--json", "--csv"]),
        row("mlp", &[], &["--json", "--csv"]),
        row("profile", &[&["--kernel IN", "--versus IN"], &PYTHON], &["--json"]),
        row(
            "tune",
            &[
                &["cuda --kernel IN", "--reference r.py --module IN", "--reference r.py --module m.py --python IN"],
                &PYTHON[2..3],
            ],
            &["--log"],
        ),
        row("report", &[&["IN", "other.json IN"]], &["--output"]),
        row("emulate", &[&["-- ./IN", "-- cat IN"]], &["--profile", "--json"]),
    ]);
    rows
}

#[track_caller]
fn expect_refusal(folder: &Path, arguments: &str, phrase: &str) {
    assert_eq!(expect(bench(arguments).current_dir(folder), 2, &[phrase]).stdout, "", "{arguments}");
}

#[test(slow)]
fn every_output_of_every_command_is_refused_the_path_of_each_input() {
    let folder = tempfile::tempdir().unwrap();
    // It is no source file by its name, so only its being an input protects it.
    let mine = folder.path().join("mine.dat");
    fs::write(&mine, CONTENTS).unwrap();
    symlink("mine.dat", folder.path().join("symbolic.dat")).unwrap();
    fs::hard_link(&mine, folder.path().join("hard.dat")).unwrap();
    for Row { command, inputs, outputs } in rows() {
        for (turn, input) in inputs.iter().enumerate() {
            let linked =
                [("mine.dat", "symbolic.dat"), ("symbolic.dat", "mine.dat"), ("mine.dat", "hard.dat")][turn % 3];
            for output in outputs {
                for (read, written) in [("mine.dat", "./mine.dat"), linked] {
                    let arguments = format!("{command} {output} {written} {}", input.replace("IN", read));
                    expect_refusal(folder.path(), &arguments, "would overwrite the input");
                }
            }
        }
    }
    assert_eq!(fs::read_to_string(mine).unwrap(), CONTENTS);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
}

#[test]
fn the_rows_have_every_flag_that_takes_a_file() {
    let help = |command: &str| expect(&mut bench(&format!("{command} --help")), 0, &[]).stdout;
    let overview = help("");
    let listed = overview.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let rows = rows();
    for command in listed.filter_map(|line| line.split_whitespace().next()) {
        let row = rows.iter().find(|row| row.command == command);
        if command == "help" {
            continue;
        }
        for line in help(command)
            .lines()
            .filter(|line| ["<FILE", "<PAGE", "<OTHER", "<PATH"].iter().any(|name| line.contains(name)))
        {
            let Some(flag) = line
                .split_whitespace()
                .find(|word| word.starts_with("--"))
                .filter(|_| line.trim_start().starts_with('-'))
            else {
                continue;
            };
            let is_covered = match row {
                Some(row) => row.inputs.iter().chain(row.outputs).any(|words| words.contains(flag)),
                // A command with no row writes nothing.
                None => ["--kernel", "--module", "--reference", "--python"].contains(&flag),
            };
            assert!(is_covered, "{command} {flag} is in no row");
        }
    }
}

#[test]
fn source_code_and_read_only_files_are_no_outputs_and_earlier_results_are() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["included.cuh", "imported.py", "locked.json", "earlier.json"] {
        fs::write(folder.path().join(name), CONTENTS).unwrap();
    }
    symlink("imported.py", folder.path().join("link.json")).unwrap();
    fs::set_permissions(folder.path().join("locked.json"), Permissions::from_mode(0o444)).unwrap();
    let time = "cpp -b 1 -f 1 -s 1 -r 1 --pacing burst --json";
    for (arguments, phrase) in [
        (format!("{time} included.cuh"), "source code"),
        (format!("{time} link.json"), "source code"),
        (format!("{time} locked.json"), "read-only"),
        (format!("{time} new.out --csv ./new.out"), "a file each"),
        ("new-kernel --force locked.json".into(), "read-only"),
    ] {
        expect_refusal(folder.path(), &arguments, phrase);
    }
    for name in ["included.cuh", "imported.py", "locked.json"] {
        assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), CONTENTS);
    }
    expect(bench(&format!("{time} earlier.json")).current_dir(&folder), 0, &["Forward:"]);
    assert!(fs::read_to_string(folder.path().join("earlier.json")).unwrap().contains("samples"));
}
