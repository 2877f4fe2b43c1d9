//! Runs a page's commands in order, and holds them to the output that it shows. docs/architecture.md has the marks.

use std::{env, fs, iter, os::unix::fs::symlink, path::Path};

use lltm_system::nvcc::Nvcc;

use super::{Page, manual};
use crate::support::{has_gpu, outcome, program, python, skip};

/// Counts of instructions and registers are those of one compiler.
const NVCC_RELEASE: &str = "release 13.0,";
const TIME_UNITS: [&str; 4] = ["ns", "us", "ms", "s"];

struct Step {
    command: String,
    shown: Vec<String>,
}

/// Each command of a `console` block, and those of our programs in an `sh` block.
fn steps(page: &Page) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    let step = |command: &str| Step { command: command.into(), shown: Vec::new() };
    for block in &page.blocks {
        for line in block.lines() {
            match (block.info.as_str(), line.strip_prefix("$ ")) {
                ("sh", _) if line.starts_with("lltm-") => steps.push(step(&line)),
                ("console", Some(command)) => steps.push(step(command)),
                ("console", None) => steps.last_mut().expect("a command comes first").shown.push(line),
                _ => {}
            }
        }
    }
    steps
}

/// `~` before a word stands for any word, or any with a digit if it has one; its unit of time may differ too. `...`
/// stands for any words.
fn words_match(shown: &[&str], printed: &[&str]) -> bool {
    let has_digit = |word: &str| word.contains(|letter: char| letter.is_ascii_digit());
    let is_unit = |word| TIME_UNITS.contains(word);
    match (shown, printed) {
        (["...", rest @ ..], _) => (0..=printed.len()).any(|skipped| words_match(rest, &printed[skipped..])),
        ([word, rest @ ..], [found, others @ ..]) if word.starts_with('~') => {
            let units = usize::from(rest.first().is_some_and(is_unit) && others.first().is_some_and(is_unit));
            (has_digit(found) || !has_digit(word)) && words_match(&rest[units..], &others[units..])
        }
        ([word, rest @ ..], [found, others @ ..]) => word == found && words_match(rest, others),
        _ => shown.is_empty() && printed.is_empty(),
    }
}

/// The first line that is not printed in its turn. Others may come between, such as a warning of a busy machine.
fn first_missing<'a>(shown: &'a [String], printed: &str) -> Option<&'a str> {
    let words = |line| str::split_whitespace(line).collect::<Vec<_>>();
    let mut printed = printed.lines();
    let mut expected = shown.iter().map(String::as_str).filter(|line| !["", "..."].contains(line));
    expected.find(|line| !printed.any(|found| words_match(&words(line), &words(found))))
}

/// Why this machine may print something else.
fn why_output_differs() -> Option<&'static str> {
    if has_gpu() {
        return Some("the commands ran, but their transcripts are of a machine with no GPU");
    }
    let is_same_compiler = Nvcc::find(None).is_ok_and(|nvcc| nvcc.version.contains(NVCC_RELEASE));
    (!is_same_compiler).then_some("the commands ran, but their transcripts' counts are those of nvcc 13.0")
}

/// Puts in the folder what the page's reader has: the checkout's examples, and each block that has a title.
fn lay_out(page: &Page, folder: &Path) {
    for name in ["examples", "tests"] {
        symlink(env::current_dir().unwrap().join(name), folder.join(name)).unwrap();
    }
    for block in &page.blocks {
        if let Some((_, title)) = block.info.split_once(" title=") {
            fs::write(folder.join(title.trim_matches('"')), &block.text).unwrap();
        }
    }
}

/// `tune` stores winners, which other tests must not meet. So this cache shares only what is compiled.
fn private_cache(cache: &Path, shared: &Path) {
    fs::create_dir(cache).unwrap();
    for name in ["kernels", "virtual-gpu"] {
        fs::create_dir_all(shared.join(name)).unwrap();
        symlink(shared.join(name), cache.join(name)).unwrap();
    }
}

fn follow(path: &str) {
    let Some(_) = python("torch") else { return };
    let page = Page::read(path);
    let steps = steps(&page);
    assert!(!steps.is_empty());
    let has_command = |words: &str| steps.iter().any(|step| step.command.contains(words));
    if has_command("lltm-emulate") && !program().with_file_name("lltm-emulate").exists() {
        return skip("needs lltm-emulate, which `scripts/cargo build --release` makes");
    }

    let folder = tempfile::tempdir().unwrap();
    lay_out(&page, folder.path());
    let mut cache = program().with_file_name("test-cache");
    if has_command("lltm-bench tune") {
        private_cache(&folder.path().join("cache"), &cache);
        cache = folder.path().join("cache");
    }
    let others = env::var_os("PATH").unwrap_or_default();
    let search_path = iter::once(program().with_file_name("")).chain(env::split_paths(&others));
    let search_path = env::join_paths(search_path).unwrap();

    let why_output_differs = why_output_differs().inspect(|reason| skip(reason));
    let mut failures = Vec::new();
    let mut code = 0;
    for (index, Step { command, shown }) in steps.iter().enumerate() {
        // Those tests run it, and keep their builds, which take minutes.
        let arguments = command.trim_start_matches("lltm-bench ").split('#').next().unwrap().trim();
        if shown.is_empty() && include_str!("../modules/examples.rs").contains(&format!("\"{arguments}\"")) {
            continue;
        }
        let gpu = if command.ends_with("# on a GPU") && !has_gpu() { "lltm-bench emulate -- " } else { "" };
        let mut shell = assert_cmd::Command::new("sh");
        shell.args(["-c", &format!("exec 2>&1; (exit {code}); {gpu}{command}")]).current_dir(&folder);
        let found = outcome(shell.env("PATH", &search_path).env("LLTM_CACHE_DIR", &cache));
        code = found.code.expect("the shell exits");

        let shows_code = steps.get(index + 1).is_some_and(|next| next.command == "echo $?");
        let is_compared = why_output_differs.is_none() || command == "echo $?";
        if code != 0 && !shows_code {
            failures.push(format!("$ {command}\n{}exit code {code}", found.stdout));
        } else if is_compared && let Some(line) = first_missing(shown, &found.stdout) {
            failures.push(format!("$ {command}\n{}lacks: {line}", found.stdout));
        }
    }
    assert!(failures.is_empty(), "{path}:\n{}", failures.join("\n\n"));
}

#[test(slow)]
fn the_readme() {
    follow("README.md");
}

#[test(slow)]
fn time_the_lltm() {
    follow("docs/guides/time-the-lltm.md");
}

#[test]
fn sanitise_cuda() {
    follow("docs/guides/sanitise-cuda.md");
}

#[test(slow)]
fn check_an_op() {
    follow("docs/guides/check-an-op.md");
}

#[test]
fn kernel_files() {
    follow("docs/reference/kernel-files.md");
}

#[test(slow)]
fn tuning() {
    follow("docs/reference/tuning.md");
}

#[test]
fn every_page_with_commands_is_followed() {
    for page in manual().iter().filter(|page| !steps(page).is_empty()) {
        let call = format!("follow({:?})", page.path);
        assert!(include_str!("transcripts.rs").contains(&call), "no test calls {call}");
    }
}

#[test]
fn only_marked_values_may_differ() {
    let printed = "note: busy\nlaunches   3\nforward  1.2 ms  same\n";
    let is_held = |shown: &[&str]| {
        let lines: Vec<String> = shown.iter().map(|line| line.to_string()).collect();
        first_missing(&lines, printed).is_none()
    };
    assert!(is_held(&["launches 3", "forward ~980 us ~slower"]));
    assert!(is_held(&["... 3", "...", "forward ... same"]));
    for wrong in ["launches 4", "launches", "launches 3 4", "forward 1.3 ms same", "forward ~1.2 ms ~1.0"] {
        assert!(!is_held(&[wrong]), "{wrong}");
    }
    assert!(!is_held(&["forward ...", "launches 3"]));
}
