//! Whether a phase became faster or slower.

use super::Thresholds;
use crate::report::statistics::Estimate;

/// Noise between processes that one process cannot see, as a fraction. A control removes part of it.
const NOISE_WITH_CONTROL: f64 = 0.08;
const NOISE_WITHOUT_CONTROL: f64 = 0.15;
/// The control feels the machine much as the work does, but not exactly: this share of its drift stays in doubt.
const DOUBTED_DRIFT: f64 = 0.25;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Faster,
    Slower,
    Same,
    Unclear,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::Same => "same",
            Self::Unclear => "unclear",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Change {
    /// New time over old, with the machine's drift divided out if that is known.
    pub ratio: Estimate,
    /// The control's new time over its old.
    pub drift: Option<f64>,
    pub verdict: Verdict,
}

/// Samples come as `[old, new]`.
pub fn change([old, new]: [&[f64]; 2], controls: Option<[&[f64]; 2]>, thresholds: &Thresholds) -> Change {
    let ratio_of_medians = |old, new| Estimate::of_median(new).over(Estimate::of_median(old));
    let drift = controls.map(|[old, new]| ratio_of_medians(old, new).value);
    if old == new && drift.is_none_or(|drift| drift == 1.0) {
        // One measurement, read twice.
        return Change { ratio: Estimate { value: 1.0, log_margin: 0.0 }, drift, verdict: Verdict::Same };
    }
    let (measured, noise) = match controls.zip(drift) {
        Some(([old_control, new_control], drift)) => {
            let ratio = Estimate::of_paired_ratio(new, new_control).over(Estimate::of_paired_ratio(old, old_control));
            (ratio.widened(DOUBTED_DRIFT * drift.ln()), NOISE_WITH_CONTROL)
        }
        None => (ratio_of_medians(old, new), NOISE_WITHOUT_CONTROL),
    };
    let ratio = measured.widened(thresholds.noise.unwrap_or(noise).ln_1p());
    Change { ratio, drift, verdict: judge(ratio, thresholds.speed) }
}

fn judge(ratio: Estimate, threshold: f64) -> Verdict {
    let (size, limit) = (ratio.value.ln().abs(), threshold.ln_1p());
    if size > limit && size > ratio.log_margin {
        if ratio.value > 1.0 { Verdict::Slower } else { Verdict::Faster }
    } else if size <= limit && size + ratio.log_margin <= 2.0 * limit {
        Verdict::Same
    } else {
        Verdict::Unclear
    }
}
