//! The plots with one row a record.

use super::{
    Axis, Block,
    groups::{Entry, Group},
    plot::{self, Row},
};
use crate::{
    Result,
    {
        Record,
        statistics::{Design, quantiles},
        summary::{BASELINE, BOTH, is_baseline_of, speed_up, with_both_passes},
        text::{duration, significant},
    },
};

pub fn speed_ups(group: &Group) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    for name in group.phase_names().into_iter().chain([BOTH]) {
        let rows: Vec<Row> = (group.entries.iter().filter(|entry| entry.record.name != BASELINE))
            .filter_map(|entry| {
                let (baseline, design) = baseline(group, entry)?;
                let [record, baseline] = [entry.record, baseline].map(with_both_passes);
                let ratio = speed_up(&baseline, record.phase(name)?, design)?;
                let row = Row::new(entry.label(), entry.colour, ratio.value, format!("{}x", significant(ratio.value)));
                Some(Row { whiskers: ratio.is_bounded().then(|| [ratio.low(), ratio.high()]), ..row })
            })
            .collect();
        let name = if name == BOTH { "forward and backward" } else { name };
        let title = format!("{name}: speed-up over {BASELINE}");
        let axis = Axis::logarithmic(&title, rows.iter().flat_map(Row::values).chain([1.0]));
        blocks.extend(figure(&rows, axis, &[1.0], "")?);
    }
    Ok(blocks)
}

/// One from the same run if there is one, since that shared the machine's state.
fn baseline<'a>(group: &Group<'a>, entry: &Entry) -> Option<(&'a Record, Design)> {
    let candidates = group.entries.iter().filter(|other| is_baseline_of(other.record, entry.record));
    let design = |other: &Entry| if std::ptr::eq(other.source, entry.source) { Design::InTurns } else { Design::Apart };
    candidates.map(|other| (other.record, design(other))).min_by_key(|(_, design)| *design == Design::Apart)
}

pub fn latencies(group: &Group) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    for name in group.phase_names() {
        let rows: Vec<Row> = (group.timed(name).into_iter())
            .map(|(entry, phase)| {
                let [least, low, lower, median, upper, high, most] =
                    quantiles(&phase.samples, [0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0]);
                Row {
                    whiskers: Some([low, high]),
                    quartiles: Some([lower, upper]),
                    extremes: Some([least, most]),
                    ..Row::new(entry.label(), entry.colour, median, duration(median))
                }
            })
            .collect();
        let axis = Axis::seconds(&format!("{name}: time of one run"), rows.iter().flat_map(Row::values));
        blocks.extend(figure(&rows, axis, &[], "")?);
    }
    Ok(blocks)
}

pub fn errors(group: &Group) -> Result<Vec<Block>> {
    let row = |entry: &Entry| {
        let error = entry.record.numerical_error?;
        Some(Row::new(entry.label(), entry.colour, error, significant(error)))
    };
    let rows: Vec<Row> = group.entries.iter().filter_map(row).collect();
    let epsilon = group.entries.iter().map(|entry| entry.record.epsilon()).fold(f64::EPSILON, f64::max);
    let axis = Axis::logarithmic("relative error", rows.iter().flat_map(Row::values).chain([epsilon]));
    figure(&rows, axis, &[epsilon], "The dashed line is the type's machine epsilon.").map(Vec::from_iter)
}

fn figure(rows: &[Row], axis: Axis, guides: &[f64], caption: &str) -> Result<Option<Block>> {
    if rows.is_empty() {
        return Ok(None);
    }
    Ok(Some(Block::Figure { svg: plot::rows(rows, axis, guides)?, caption: caption.into() }))
}
