//! Summaries of samples. Each is NaN for no samples.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// Neighbouring samples share the machine's state, so intervals count blocks of them as the observations.
const BLOCKS: usize = 10;
/// A stretch has at least this many samples, and there are at most so many, lest the fastest be a fluke.
const LEAST_STRETCH: usize = 10;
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
        let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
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

/// A positive quantity with its 95% confidence interval.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// The interval's half-width on a logarithmic scale. Infinite with fewer than two samples.
    pub log_margin: f64,
}

impl Estimate {
    pub fn of_median(samples: &[f64]) -> Self {
        let blocks = log_block_medians(samples, samples.len().min(BLOCKS));
        Self { value: median(samples), log_margin: Self::of_logarithms(blocks).log_margin }
    }

    /// The median of the fastest stretch of consecutive samples. Other programs only ever add time, so this
    /// differs less between processes than the median of all does. Its margin is the distance to the next stretch.
    pub fn of_calmest_stretch(samples: &[f64]) -> Self {
        let count = (samples.len() / LEAST_STRETCH).clamp(1, MOST_STRETCHES);
        let mut levels = log_block_medians(samples, count);
        levels.sort_by(f64::total_cmp);
        match levels[..] {
            [calmest, next, ..] => Self { value: calmest.exp(), log_margin: next - calmest },
            _ => Self::of_median(samples),
        }
    }

    /// The ratio of two series that were sampled in turns. What slowed both at once cancels, block by block.
    pub fn of_paired_ratio(numerator: &[f64], denominator: &[f64]) -> Self {
        let count = numerator.len().min(denominator.len()).min(BLOCKS);
        let pairs = log_block_medians(numerator, count).into_iter().zip(log_block_medians(denominator, count));
        Self::of_logarithms(pairs.map(|(above, below)| above - below).collect())
    }

    /// The ratio to an independent estimate.
    pub fn over(self, other: Self) -> Self {
        let value = self.value.max(SHORTEST_SECONDS) / other.value.max(SHORTEST_SECONDS);
        Self { value, ..self }.widened(other.log_margin)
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

    /// The 20% trimmed mean with Tukey and McLaughlin's interval, which a disturbed block or two do not move.
    fn of_logarithms(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let trimmed = values.len() / 5;
        let kept = &values[trimmed..values.len() - trimmed];
        let value = mean(kept).exp();
        let freedom = kept.len() as f64 - 1.0;
        let Ok(student) = StudentsT::new(0.0, 1.0, freedom) else { return Self { value, log_margin: f64::INFINITY } };
        let winsorized: Vec<f64> = values.iter().map(|value| value.max(kept[0]).min(kept[kept.len() - 1])).collect();
        let centre = mean(&winsorized);
        let squares: f64 = winsorized.iter().map(|value| (value - centre).powi(2)).sum();
        let standard_error = (squares / (kept.len() as f64 * freedom)).sqrt();
        Self { value, log_margin: student.inverse_cdf(CONFIDENCE.midpoint(1.0)) * standard_error }
    }
}

fn log_block_medians(samples: &[f64], count: usize) -> Vec<f64> {
    let edge = |block: usize| block * samples.len() / count;
    (0..count).map(|block| median(&samples[edge(block)..edge(block + 1)]).max(SHORTEST_SECONDS).ln()).collect()
}
