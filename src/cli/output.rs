//! Printing that never panics.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    sync::LazyLock,
};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::{
    Error, Result,
    report::{
        table::{Style, Table, markdown},
        text::printable,
    },
    runner::{Observer, Steps},
};

/// Whatever is printed goes above these.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Tells the user of a run's progress, on stderr.
pub struct Terminal;

impl Observer for Terminal {
    fn note(&self, text: &str) {
        note(format!("note: {text}"));
    }

    fn warn(&self, text: &str) {
        note(format!("warning: {text}"));
    }

    fn still_busy(&self, what: &str, seconds: u64) {
        note(format!("{what} ({seconds} s so far)"));
    }

    fn begin(&self, what: &str, steps: usize) -> Box<dyn Steps> {
        Box::new(Bar(progress_bar(steps, what)))
    }

    fn fatal(&self, error: &Error) {
        note(format!("error: {error}"));
    }
}

struct Bar(ProgressBar);

impl Steps for Bar {
    fn reach(&self, done: usize, planned: usize) {
        self.0.set_length(planned as u64);
        self.0.set_position(done as u64);
    }
}

#[derive(clap::Args, Debug, Clone, Copy, Default)]
pub struct TableArgs {
    /// Print tables as Markdown
    #[arg(long)]
    pub markdown: bool,
}

impl TableArgs {
    pub fn print(self, table: &Table) -> Result<()> {
        // A program that reads a pipe gets one line for each row.
        line(match console::Term::stdout().size_checked() {
            _ if self.markdown => table.render(Style::Markdown),
            Some((_, columns)) => table.render_within(columns.into()),
            None => table.render(Style::Terminal),
        })
    }

    /// A line under a table, which may hold the user's text.
    pub fn print_remark(self, remark: &str) -> Result<()> {
        line(if self.markdown { format!("- {}", markdown(remark)) } else { printable(remark) })
    }
}

/// Prints a result. A reader that has left is no failure, so files still get saved.
pub fn line(text: impl Display) -> Result<()> {
    match BARS.suspend(|| writeln!(io::stdout(), "{text}")) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            Err(Error::Invalid(format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Prints a note or a warning.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{text}"));
}

/// A misspelt key would otherwise pass for an absent one.
pub fn note_ignored(keys: &[String]) {
    if !keys.is_empty() {
        note(format!("note: these keys of --inputs are ignored: {}", crate::tensors::listed(keys)));
    }
}

/// A bar on stderr, drawn on a terminal only.
pub fn progress_bar(length: usize, label: impl Into<String>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {pos}/{len}, {eta} left")
        .map_or_else(|_| ProgressStyle::default_bar(), |style| style.progress_chars("=> "));
    BARS.add(ProgressBar::new(length as u64))
        .with_style(style)
        .with_message(label.into())
        .with_finish(indicatif::ProgressFinish::AndClear)
}
