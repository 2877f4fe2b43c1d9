//! One axis type for every plot: logarithmic, or a list of names.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

use crate::text::{printable, scaled};

/// Logarithmic axes stop here, whatever a file holds.
const EXTREME: f64 = 1e30;

#[derive(Clone)]
pub struct Axis {
    pub(super) title: String,
    range: Range<f64>,
    logarithmic: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Covers the positive `values`, with a little room at both ends.
    pub fn logarithmic(title: &str, values: impl IntoIterator<Item = f64>) -> Self {
        Self::labelled(title, values, plain)
    }

    pub fn seconds(title: &str, values: impl IntoIterator<Item = f64>) -> Self {
        Self::labelled(title, values, |seconds| {
            let (value, unit) = scaled(seconds);
            format!("{} {unit}", plain(value))
        })
    }

    /// The names stand at 0, 1, 2 and so on. Only every few are written if there are more than `most_labels`.
    pub fn names(title: &str, names: &[String], most_labels: usize) -> Self {
        let ticks = names.iter().enumerate().map(|(index, name)| (index as f64, shorten(name)));
        let ticks = ticks.step_by(names.len().div_ceil(most_labels).max(1)).collect();
        Self { title: title.into(), range: -0.5..names.len() as f64 - 0.5, logarithmic: false, ticks }
    }

    pub(super) fn reversed(self) -> Self {
        Self { range: self.range.end..self.range.start, ..self }
    }

    pub(super) fn longest_label(&self) -> usize {
        self.ticks.iter().map(|(_, label)| label.chars().count()).max().unwrap_or(0)
    }

    fn labelled(title: &str, values: impl IntoIterator<Item = f64>, label: fn(f64) -> String) -> Self {
        let usable = values.into_iter().filter(|value| *value > 0.0).map(|value| value.clamp(1.0 / EXTREME, EXTREME));
        let extent = usable.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (least, most) = extent.unwrap_or((1.0, 1.0));
        let room = (most / least).powf(0.04).max(1.3);
        let range = least / room..most * room;
        let decades = (range.end / range.start).log10();
        let multiples: &[f64] = match decades {
            ..1.0 => &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0],
            ..3.5 => &[1.0, 2.0, 5.0],
            _ => &[1.0],
        };
        let ticks = (range.start.log10().floor() as i32..=range.end.log10().ceil() as i32)
            .step_by((decades / 10.0).ceil() as usize)
            .flat_map(|power| multiples.iter().map(move |multiple| multiple * 10f64.powi(power)))
            .filter(|tick| range.contains(tick))
            .map(|tick| (tick, label(tick)))
            .collect();
        Self { title: title.into(), range, logarithmic: true, ticks }
    }
}

/// A round number, without the digits that binary fractions add.
fn plain(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    if (1e-3..1e6).contains(&rounded) { rounded.to_string() } else { format!("{rounded:e}") }
}

/// Cuts out the middle of a label that would crowd out the plot. The table of records has it whole.
pub(super) fn shorten(label: &str) -> String {
    const HALF: usize = 24;
    let letters: Vec<char> = printable(label).chars().collect();
    if letters.len() <= 2 * HALF {
        return letters.into_iter().collect();
    }
    letters[..HALF].iter().chain(&['…']).chain(&letters[letters.len() - HALF..]).collect()
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let scale = |value: f64| if self.logarithmic { value.max(f64::MIN_POSITIVE).ln() } else { value };
        let fraction = (scale(*value) - scale(self.range.start)) / (scale(self.range.end) - scale(self.range.start));
        first + (fraction.clamp(0.0, 1.0) * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.iter().map(|tick| tick.0).collect() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks.iter().find(|tick| tick.0 == *value).map(|tick| tick.1.clone()).unwrap_or_default()
    }
}
