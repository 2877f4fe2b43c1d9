//! `compare`.

use std::path::PathBuf;

use super::output::{self, TableArgs};
use crate::{
    Error, Result,
    report::{
        compare::{Comparison, Thresholds, compare},
        json,
        text::printable,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The earlier result file, from --json
    #[arg(value_name = "OLD.json")]
    old: PathBuf,
    /// The later result file
    #[arg(value_name = "NEW.json")]
    new: PathBuf,
    /// The change in time that matters
    #[arg(long, value_name = "PERCENT", value_parser = percentage, allow_negative_numbers = true)]
    #[arg(default_value_t = Thresholds::default().speed * 100.0)]
    threshold: f64,
    /// How many times larger the numerical error may become
    #[arg(long, value_name = "FACTOR", value_parser = factor, allow_negative_numbers = true)]
    #[arg(default_value_t = Thresholds::default().error)]
    error_threshold: f64,
    /// How much identical runs differ on this machine [default: 20, or 5 if both files have several processes]
    #[arg(long, value_name = "PERCENT", value_parser = percentage, allow_negative_numbers = true)]
    noise: Option<f64>,
    /// Pass although the new file lacks a record or a phase that the old one has
    #[arg(long)]
    allow_missing: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    let old = json::read(&args.old)?;
    let new = json::read(&args.new)?;
    let noise = args.noise.map(|percent| percent / 100.0);
    let comparison =
        compare(&old, &new, &Thresholds { speed: args.threshold / 100.0, error: args.error_threshold, noise })?;
    for warning in &comparison.warnings {
        output::note(format!("warning: {}", printable(warning)));
    }
    if !comparison.timings.is_empty() {
        args.table.print(&comparison.table(["old", "new"]))?;
        output::line(format!("\n{}", comparison.counts()))?;
    }
    comparison.remarks().iter().try_for_each(|remark| args.table.print_remark(remark))?;
    gate(&comparison, args.allow_missing)
}

/// It passes only what was judged.
fn gate(comparison: &Comparison, allows_missing: bool) -> Result<()> {
    match comparison.regressions() {
        0 => {}
        1 => return Err(Error::Failed("1 regression".into())),
        count => return Err(Error::Failed(format!("{count} regressions"))),
    }
    let doubt = match comparison.suspects() {
        _ if comparison.timings.is_empty() => "the files have no times to compare".into(),
        0 if comparison.missing == 0 || allows_missing => return Ok(()),
        0 => "the new file lacks what the old one has measured; measure it too, or pass --allow-missing".into(),
        1 => "1 phase looks slower but is unclear; remove the cause above, and measure again".into(),
        count => format!("{count} phases look slower but are unclear; remove the cause above, and measure again"),
    };
    Err(Error::NotJudged(format!("not judged: {doubt}")))
}

pub fn percentage(text: &str) -> Result<f64, String> {
    at_least(0.0, text.strip_suffix('%').unwrap_or(text))
}

fn factor(text: &str) -> Result<f64, String> {
    at_least(1.0, text)
}

fn at_least(least: f64, text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= least);
    number.ok_or_else(|| format!("expected a number of at least {least}"))
}
