//! The flags and the verdict of `all --versus`.

use super::{
    compare::percentage,
    output::{self, TableArgs},
};
use crate::{
    Result,
    report::{
        Results,
        compare::{VERSUS_THRESHOLD, in_turns},
        summary,
    },
    worker::python::Entry,
};

#[derive(clap::Args)]
pub struct VersusArgs {
    /// Time this kernel file or module in turns with --kernel or --module, or else with ours, and say if it is faster
    #[arg(long, value_name = "FILE")]
    pub versus: Option<Entry>,
    /// With --versus, the change in time that matters
    #[arg(long, value_name = "PERCENT", value_parser = percentage, allow_negative_numbers = true, requires = "versus")]
    #[arg(default_value_t = VERSUS_THRESHOLD * 100.0)]
    threshold: f64,
}

impl VersusArgs {
    pub fn print(&self, results: &Results, style: TableArgs) -> Result<()> {
        let comparison = in_turns(&results.records, self.threshold / 100.0);
        let mut remarks = summary::remarks(results);
        if !comparison.timings.is_empty() {
            style.print(&comparison.table(["first", "second"]))?;
            output::line("")?;
        } else if results.records.iter().any(|record| record.emulated && record.skipped.is_some()) {
            remarks.push("There is no verdict without a GPU. `profile --versus` compares two files' counts.".into());
        }
        let mut lines = remarks.into_iter().chain(comparison.remarks()).chain(comparison.conclusions());
        lines.try_for_each(|line| style.print_remark(&line))
    }
}
