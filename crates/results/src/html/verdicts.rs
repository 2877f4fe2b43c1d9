//! The page's first section: each later file against the first, and what `--versus` timed.

use super::{Block, Section, Source};
use crate::compare::{Comparison, Thresholds, VERSUS_THRESHOLD, compare, in_turns};

pub fn section(sources: &[Source]) -> Option<Section> {
    let ([first, later @ ..], mut blocks) = (sources, Vec::new()) else { return None };
    for source in sources {
        let title = format!("Timed in turns, in {}", source.name);
        blocks.extend(show(title, &in_turns(&source.results.records, VERSUS_THRESHOLD), ["first", "second"]));
    }
    for source in later {
        let title = format!("{} against {}", source.name, first.name);
        match compare(&first.results, &source.results, &Thresholds::default()) {
            Ok(comparison) => blocks.extend(show(title, &comparison, ["old", "new"])),
            Err(cause) => blocks.extend([Block::Heading(title), Block::Text(cause.to_string())]),
        }
    }
    (!blocks.is_empty()).then(|| Section { title: "Verdicts".into(), blocks })
}

fn show(title: String, comparison: &Comparison, sides: [&str; 2]) -> Vec<Block> {
    if comparison.timings.is_empty() && comparison.faults.is_empty() {
        return Vec::new();
    }
    let mut blocks = vec![Block::Heading(title), Block::Text(comparison.counts())];
    blocks.extend(comparison.conclusions().into_iter().map(Block::Text));
    blocks.push(Block::Table(comparison.table(sides)));
    let warnings = comparison.warnings.iter().map(|warning| format!("warning: {warning}"));
    blocks.extend(warnings.chain(comparison.remarks()).map(Block::Text));
    blocks
}
