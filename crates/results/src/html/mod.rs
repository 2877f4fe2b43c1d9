//! One self-contained page. It is a list of sections, and any command's results can supply more.

mod axis;
mod figures;
mod groups;
mod page;
pub mod plot;
pub mod profile;
mod scaling;
pub mod tuning;
mod verdicts;

pub use axis::Axis;
pub use page::{Block, Section, page};

use super::{Results, summary};
use crate::Result;

pub struct Source {
    /// What the page calls the file.
    pub name: String,
    pub results: Results,
}

/// Everything that the page says about result files.
pub fn sections(sources: &[Source]) -> Result<Vec<Section>> {
    let groups = groups::group(sources);
    let section = |title: &str, about: &str, draw: fn(&groups::Group) -> Result<Vec<Block>>| -> Result<Section> {
        let mut blocks = Vec::new();
        for group in &groups {
            let figures = draw(group)?;
            blocks.extend((!figures.is_empty()).then(|| Block::Heading(group.title.clone())));
            blocks.extend(figures);
        }
        let lead = if blocks.is_empty() { "These files have nothing to plot here." } else { "" };
        blocks.insert(0, Block::Text(format!("{about} {lead}")));
        Ok(Section { title: title.into(), blocks })
    };
    let plots_and_records = [
        section(
            "Speed-ups",
            "The time of py over that of each other implementation, with its 95% interval.",
            figures::speed_ups,
        )?,
        section(
            "Latency distributions",
            "Boxes span the quartiles and whiskers the 5th to the 95th percentile. Dots are the fastest and slowest runs.",
            figures::latencies,
        )?,
        section(
            "Time against shape",
            "Median times at two or more shapes, in order of work. A dashed line marks where another takes the lead.",
            scaling::time_against_shape,
        )?,
        section(
            "Roofline",
            "Speed against operations per byte that must be moved, under the ceilings measured on the same machine. \
             Data that stays in the cache can rise above the sloping roof.",
            scaling::roofline,
        )?,
        section(
            "Numerical error",
            "The largest error against the f64 reference, relative to each tensor's largest value.",
            figures::errors,
        )?,
        Section { title: "Records".into(), blocks: sources.iter().flat_map(describe).collect() },
    ];
    Ok(verdicts::section(sources).into_iter().chain(plots_and_records).collect())
}

fn describe(Source { name, results }: &Source) -> Vec<Block> {
    let versions: Vec<String> = results.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    let mut blocks = vec![
        Block::Heading(name.clone()),
        Block::Code(results.command.join(" ")),
        Block::Text(format!("{}; {}; seed {}.", results.machine, versions.join(", "), results.seed)),
        Block::Table(summary::table(results)),
    ];
    blocks.extend(summary::remarks(results).into_iter().map(Block::Text));
    blocks
}
