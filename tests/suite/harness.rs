//! Runs the tests. Unlike Rust's own harness, it counts one that finds it cannot run as ignored, and not as passed.
//!
//! A slow test runs with `--ignored` or `--include-ignored`, or when a filter chooses it.

use std::{cell::RefCell, panic::resume_unwind, process::ExitCode, sync::Mutex, thread, time::Instant};

use clap::Parser;
use libtest_mimic::{Arguments, Completion, Trial};

pub struct Test {
    pub path: &'static str,
    pub run: fn(),
    pub is_slow: bool,
}

inventory::collect!(Test);

/// Those that take longer are listed at the end, as candidates for the slow tier.
const NOTABLE_SECONDS: u64 = 4;

static NOTABLE: Mutex<Vec<(u64, &str)>> = Mutex::new(Vec::new());

thread_local! {
    static WHY_SKIPPED: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// The running test counts as ignored, unless it fails.
pub fn skip(reason: &str) {
    WHY_SKIPPED.set(Some(reason.into()));
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    arguments: Arguments,
    /// More filters, of which a test must match one
    others: Vec<String>,
}

pub fn main() -> ExitCode {
    let Flags { mut arguments, others: mut filters } = Flags::parse();
    filters.extend(arguments.filter.take());
    let matches = |name: &str, filter: &String| if arguments.exact { name == filter } else { name.contains(filter) };
    let is_chosen = |test: &Trial| filters.is_empty() || filters.iter().any(|filter| matches(test.name(), filter));
    let in_its_tier =
        |test: &'static Test| trial(test).with_ignored_flag(test.is_slow && (filters.is_empty() || arguments.ignored));
    let mut trials: Vec<Trial> = inventory::iter::<Test>().map(in_its_tier).filter(is_chosen).collect();
    trials.sort_by(|one, other| one.name().cmp(other.name()));
    let conclusion = libtest_mimic::run(&arguments, trials);
    let mut notable = NOTABLE.lock().unwrap();
    notable.sort();
    notable.iter().rev().for_each(|(seconds, name)| eprintln!("{seconds:4} s  {name}"));
    conclusion.exit_code()
}

/// Each has a thread of its own, which bears its name.
fn trial(test: &'static Test) -> Trial {
    let name = test.path.trim_start_matches("suite::");
    Trial::ignorable_test(name, move || {
        let run = || {
            (test.run)();
            WHY_SKIPPED.take()
        };
        let began = Instant::now();
        let why_skipped = thread::Builder::new().name(name.into()).spawn(run)?.join();
        if began.elapsed().as_secs() > NOTABLE_SECONDS {
            NOTABLE.lock().unwrap().push((began.elapsed().as_secs(), name));
        }
        Ok(why_skipped
            .unwrap_or_else(|panic| resume_unwind(panic))
            .map_or(Completion::Completed, Completion::ignored_with))
    })
}
