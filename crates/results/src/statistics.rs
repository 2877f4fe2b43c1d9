//! Summaries of samples. Each is NaN for no samples.

use std::ops::Range;

use statrs::distribution::{ContinuousCDF, StudentsT};

/// Neighbouring samples share the machine's state, so intervals count blocks of them as the observations.
const BLOCKS: usize = 10;
/// A stretch has at least this many samples, and there are at most so many, lest the fastest be a fluke.
const LEAST_STRETCH: usize = 5;
const MOST_STRETCHES: usize = 30;
const CONFIDENCE: f64 = 0.95;
/// A median that is less certain than this is too noisy to trust.
pub const NOISY_MARGIN: f64 = 0.10;
/// Stands in for a reading of zero, which has no logarithm.
pub const SHORTEST_SECONDS: f64 = 1e-12;

pub fn minimum(samples: &[f64]) -> f64 {
    samples.iter().copied().fold(f64::NAN, f64::min)
}

pub fn mean(samples: &[f64]) -> f64 {
    samples.iter().sum::<f64>() / samples.len() as f64
}

pub fn median(samples: &[f64]) -> f64 {
    quantiles(samples, [0.5])[0]
}

/// Interpolates between neighbours, as NumPy does by default.
pub fn quantiles<const N: usize>(samples: &[f64], fractions: [f64; N]) -> [f64; N] {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return [f64::NAN; N] };
    fractions.map(|fraction| {
        let position = fraction * last as f64;
        let below = sorted[position.floor() as usize];
        let above = sorted[position.ceil() as usize];
        if below == above { below } else { below + (above - below) * position.fract() }
    })
}

/// The interquartile range, as a fraction of the median.
pub fn spread(samples: &[f64]) -> f64 {
    let [lower, middle, upper] = quantiles(samples, [0.25, 0.5, 0.75]);
    (upper - lower) / middle
}

/// One sample gives no evidence either way, and is not called noisy.
pub fn is_too_noisy(samples: &[f64]) -> bool {
    samples.len() > 1 && Estimate::of_median(samples).relative_margin() > NOISY_MARGIN
}

/// How a process's runs are cut up.
pub fn stretches(runs: usize) -> impl Iterator<Item = Range<usize>> {
    equal_parts(runs, (runs / LEAST_STRETCH).clamp(1, MOST_STRETCHES))
}

/// The fastest stretch of consecutive samples. Other programs only ever add time, so its median differs less between
/// processes than the median of all does.
pub fn calmest_stretch(samples: &[f64]) -> &[f64] {
    let levels = stretches(samples.len()).map(|stretch| &samples[stretch]).map(|stretch| (median(stretch), stretch));
    levels.min_by(|one, other| one.0.total_cmp(&other.0)).map_or(samples, |(_, stretch)| stretch)
}

/// How two series were sampled.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Design {
    /// Each sample has a partner from the same round, so what slowed both cancels.
    InTurns,
    Apart,
}

/// A positive quantity with its 95% confidence interval.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// The interval's half-width on a logarithmic scale. Infinite with fewer than two samples.
    pub log_margin: f64,
}

impl Estimate {
    pub fn of_median(samples: &[f64]) -> Self {
        Self { value: median(samples), ..TrimmedMean::of_series(samples).estimate() }
    }

    /// Every ratio of times comes from here.
    pub fn of_ratio(numerator: &[f64], denominator: &[f64], design: Design) -> Self {
        if design == Design::Apart {
            return TrimmedMean::of_series(numerator).minus(TrimmedMean::of_series(denominator)).estimate();
        }
        let count = numerator.len().min(denominator.len());
        let pairs = log_block_medians(numerator, count).into_iter().zip(log_block_medians(denominator, count));
        let differences: Vec<f64> = pairs.map(|(above, below)| above - below).collect();
        let levels = blocks(&differences, count.min(BLOCKS)).map(|block| TrimmedMean::of(block.to_vec()).value);
        TrimmedMean::of(levels.collect()).estimate()
    }

    /// With one more independent source of error.
    pub fn widened(self, log_margin: f64) -> Self {
        Self { log_margin: self.log_margin.hypot(log_margin), ..self }
    }

    pub fn is_bounded(self) -> bool {
        self.relative_margin().is_finite()
    }

    pub fn low(self) -> f64 {
        self.value / self.log_margin.exp()
    }

    pub fn high(self) -> f64 {
        self.value * self.log_margin.exp()
    }

    /// How far the interval reaches above the value, as a fraction of it.
    pub fn relative_margin(self) -> f64 {
        self.log_margin.exp_m1()
    }
}

/// A 20% trimmed mean of logarithms, which a disturbed observation or two do not move. Its interval is Tukey and
/// McLaughlin's, and that of a difference is Yuen's.
struct TrimmedMean {
    value: f64,
    variance: f64,
    freedom: f64,
}

impl TrimmedMean {
    fn of_series(samples: &[f64]) -> Self {
        Self::of(log_block_medians(samples, samples.len().min(BLOCKS)))
    }

    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let trimmed = values.len() / 5;
        let kept = &values[trimmed..values.len() - trimmed];
        let winsorized: Vec<f64> = values.iter().map(|value| value.max(kept[0]).min(kept[kept.len() - 1])).collect();
        let centre = mean(&winsorized);
        let freedom = kept.len() as f64 - 1.0;
        let squares: f64 = winsorized.iter().map(|value| (value - centre).powi(2)).sum();
        Self { value: mean(kept), variance: squares / (kept.len() as f64 * freedom), freedom }
    }

    fn minus(self, other: Self) -> Self {
        let variance = self.variance + other.variance;
        let welch = variance.powi(2) / (self.variance.powi(2) / self.freedom + other.variance.powi(2) / other.freedom);
        // With no variance Welch's rule is 0/0, which `max` passes over.
        Self { value: self.value - other.value, variance, freedom: welch.max(self.freedom.min(other.freedom)) }
    }

    fn estimate(self) -> Estimate {
        let factor =
            StudentsT::new(0.0, 1.0, self.freedom).map(|student| student.inverse_cdf(CONFIDENCE.midpoint(1.0)));
        let log_margin = factor.map_or(f64::INFINITY, |factor| factor * self.variance.sqrt());
        Estimate { value: self.value.exp(), log_margin }
    }
}

fn equal_parts(length: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).map(move |part| part * length / count..(part + 1) * length / count)
}

fn blocks(samples: &[f64], count: usize) -> impl Iterator<Item = &[f64]> {
    equal_parts(samples.len(), count).map(|block| &samples[block])
}

fn log_block_medians(samples: &[f64], count: usize) -> Vec<f64> {
    blocks(samples, count).map(|block| median(block).max(SHORTEST_SECONDS).ln()).collect()
}
