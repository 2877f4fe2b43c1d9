//! Runs the commands that the README and the walk-throughs show, in order, and holds them to the output shown.

use std::{env, fs, iter, os::unix::fs::symlink};

use crate::support::{has_gpu, outcome, program, python};

struct Shown {
    command: String,
    output: Vec<String>,
}

/// Each command of a `console` block, and those of this program in an `sh` block.
fn commands(page: &str) -> Vec<Shown> {
    let mut found: Vec<Shown> = Vec::new();
    for block in page.replace("\\\n", "").split("```").skip(1).step_by(2) {
        let (language, lines) = block.split_once('\n').unwrap();
        for line in lines.lines() {
            let shown = |command: &str| Shown { command: command.into(), output: Vec::new() };
            match (language, line.strip_prefix("$ ")) {
                ("sh", _) if line.starts_with("lltm-bench ") => found.push(shown(line)),
                ("console", Some(command)) => found.push(shown(command)),
                ("console", None) => found.last_mut().unwrap().output.push(line.into()),
                _ => {}
            }
        }
    }
    found
}

/// Its words, without those that hold a number.
fn wording(text: &str) -> String {
    let words = text.split_whitespace().filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()));
    words.collect::<Vec<_>>().join(" ")
}

#[derive(PartialEq)]
enum Output {
    Repeats,
    DependsOnTimes,
}

fn follow(path: &str, output: Output) {
    let Some(_) = python("torch") else { return };
    let (folder, root) = (tempfile::tempdir().unwrap(), env::current_dir().unwrap());
    for name in ["examples", "tests"] {
        symlink(root.join(name), folder.path().join(name)).unwrap();
    }
    let others = env::var_os("PATH").unwrap_or_default();
    let search_path =
        env::join_paths(iter::once(program().with_file_name("")).chain(env::split_paths(&others))).unwrap();
    let steps = commands(&fs::read_to_string(path).unwrap());
    assert!(!steps.is_empty());
    for Shown { command, output: lines } in steps {
        // Those tests keep their builds, which take minutes.
        let arguments = command.trim_start_matches("lltm-bench ").split('#').next().unwrap().trim();
        if include_str!("modules/examples.rs").contains(&format!("\"{arguments}\"")) {
            continue;
        }
        let gpu = if command.contains("on a GPU") && !has_gpu() { "lltm-bench emulate -- " } else { "" };
        let mut shell = assert_cmd::Command::new("sh");
        shell.args(["-c", &format!("{gpu}{command}")]).current_dir(&folder).env("PATH", &search_path);
        let found = outcome(shell.env("LLTM_CACHE_DIR", folder.path().join("cache")));
        let printed = found.stdout + &found.stderr;
        let is_failure = lines.iter().any(|line| line.starts_with("error: "));
        let is_regression = command.contains(" compare ") && printed.contains("regression");
        assert_eq!(found.code, Some((is_failure || is_regression).into()), "{command}\n{printed}");
        for line in lines.iter().filter(|_| output == Output::Repeats && !has_gpu()) {
            assert!(
                wording(&printed).contains(&wording(line.trim_end_matches("..."))),
                "{command}: no `{line}` in\n{printed}"
            );
        }
    }
}

#[test]
fn the_readme() {
    follow("README.md", Output::DependsOnTimes);
}

#[test]
fn kernels() {
    follow("docs/kernels.md", Output::Repeats);
}

#[test]
fn profiling() {
    follow("docs/profiling.md", Output::Repeats);
}

#[test]
fn tuning() {
    follow("docs/tuning.md", Output::DependsOnTimes);
}

#[test]
fn verdicts() {
    follow("docs/verdicts.md", Output::DependsOnTimes);
}
