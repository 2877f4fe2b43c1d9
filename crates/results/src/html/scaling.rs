//! The plots of how speed goes with size.

use plotters::prelude::Ranged;

use super::{
    Axis, Block,
    groups::{Entry, Group, distinct},
    plot::{self, Mark, Series},
};
use crate::{
    Result,
    {Ceiling, Phase, Record, statistics::median, text::significant},
};

const GIGA: f64 = 1e9;
/// As many letters as fit side by side under a plot.
const LETTERS_ACROSS: usize = 90;

pub fn time_against_shape(group: &Group) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    for name in group.phase_names() {
        let mut timed = group.timed(name);
        let counted = timed.iter().all(|(_, phase)| phase.flops.is_some());
        let work = |(entry, phase): &(&Entry, &Phase)| phase.flops.filter(|_| counted).unwrap_or(volume(entry.record));
        timed.sort_by(|first, second| work(first).total_cmp(&work(second)));
        let shapes = distinct(timed.iter().map(|(entry, _)| entry.record.size()));
        if shapes.len() < 2 {
            continue;
        }
        let mut lines = Vec::new();
        for (entry, phase) in timed {
            let size = entry.record.size();
            let position = shapes.iter().position(|shape| *shape == size).unwrap_or(0);
            add_point(
                &mut lines,
                entry.series.clone(),
                entry.colour,
                Mark::Line,
                (position as f64, median(&phase.samples)),
            );
        }
        lines.sort_by_key(|line| line.colour);
        lines.iter_mut().for_each(|line| line.points.sort_by(|first, second| first.0.total_cmp(&second.0)));
        let (guides, sentences): (Vec<f64>, Vec<String>) = crossovers(&lines, &shapes).into_iter().unzip();
        let longest = shapes.iter().map(|shape| shape.chars().count()).max().unwrap_or(0);
        let x = Axis::names("shape", &shapes, (LETTERS_ACROSS / (longest + 2)).max(2));
        let y =
            Axis::seconds(&format!("{name}: median time"), lines.iter().flat_map(|line| &line.points).map(|at| at.1));
        blocks.push(Block::Figure { svg: plot::series(&lines, x, y, &guides)?, caption: sentences.join(" ") });
    }
    Ok(blocks)
}

/// The product of the sizes, which orders shapes when operations were not counted.
fn volume(record: &Record) -> f64 {
    record.shape.split('x').filter_map(|size| size.parse::<f64>().ok()).product::<f64>()
        * record.steps.unwrap_or(1) as f64
}

/// Where the lead changes between neighbouring shapes, among the lines that have both.
fn crossovers(lines: &[Series], shapes: &[String]) -> Vec<(f64, String)> {
    let time = |line: &Series, position: usize| line.points.iter().find(|at| at.0 == position as f64).map(|at| at.1);
    let crossover = |left: usize| {
        let spans: Vec<_> =
            lines.iter().filter_map(|line| Some((&line.label, [time(line, left)?, time(line, left + 1)?]))).collect();
        let leader = |side: usize| spans.iter().min_by(|first, second| first.1[side].total_cmp(&second.1[side]));
        let (before, old) = leader(0)?;
        let (after, new) = leader(1)?;
        let behind = (new[0] / old[0]).ln();
        let ahead = (old[1] / new[1]).ln();
        let sentence = format!("{after} overtakes {before} between {} and {}.", shapes[left], shapes[left + 1]);
        let fraction = behind / (behind + ahead);
        (before != after && fraction.is_finite()).then_some((left as f64 + fraction, sentence))
    };
    (0..shapes.len() - 1).filter_map(crossover).collect()
}

pub fn roofline(group: &Group) -> Result<Vec<Block>> {
    let mut series = Vec::new();
    for (index, name) in group.phase_names().into_iter().enumerate() {
        let mark = if index % 2 == 0 { Mark::Dots } else { Mark::Rings };
        for (entry, phase) in group.timed(name).into_iter().filter(|(entry, _)| !entry.record.emulated) {
            if let Some(point) = roofline_point(phase) {
                add_point(&mut series, format!("{} {name}", entry.series), entry.colour, mark, point);
            }
        }
    }
    if series.is_empty() {
        return Ok(Vec::new());
    }
    let (peak, bandwidth) = group.ceiling().map_or((None, None), in_giga);
    let ridge = peak.zip(bandwidth).map(|(peak, bandwidth)| peak / bandwidth);
    let intensities = series.iter().flat_map(|series| &series.points).map(|at| at.0);
    let x = Axis::logarithmic("operations per byte", intensities.chain(ridge));
    if peak.or(bandwidth).is_some() {
        let height = |at: f64| peak.unwrap_or(f64::INFINITY).min(bandwidth.map_or(f64::INFINITY, |slope| slope * at));
        let corners = [Some(x.range().start), ridge, Some(x.range().end)].into_iter().flatten();
        let points = corners.map(|at| (at, height(at))).collect();
        series.push(Series { label: "ceiling".into(), colour: 0, mark: Mark::Roof, points });
    }
    let y = Axis::logarithmic("GFLOP/s", series.iter().flat_map(|series| &series.points).map(|at| at.1));
    let state =
        |rate: Option<f64>, unit| rate.map_or("not measured".into(), |rate| format!("{} {unit}", significant(rate)));
    let caption = format!("Peak: {}. Bandwidth: {}.", state(peak, "GFLOP/s"), state(bandwidth, "GB/s"));
    Ok(vec![Block::Figure { svg: plot::series(&series, x, y, &[])?, caption }])
}

fn in_giga(ceiling: &Ceiling) -> (Option<f64>, Option<f64>) {
    (ceiling.flops_per_second.map(|rate| rate / GIGA), ceiling.bytes_per_second.map(|rate| rate / GIGA))
}

fn roofline_point(phase: &Phase) -> Option<(f64, f64)> {
    let point = (phase.flops? / phase.bytes?, phase.flops_per_second()? / GIGA);
    (point.0.is_normal() && point.1.is_normal()).then_some(point)
}

fn add_point(all: &mut Vec<Series>, label: String, colour: usize, mark: Mark, point: (f64, f64)) {
    match all.iter_mut().find(|series| series.label == label) {
        Some(series) => series.points.push(point),
        None => all.push(Series { label, colour, mark, points: vec![point] }),
    }
}
