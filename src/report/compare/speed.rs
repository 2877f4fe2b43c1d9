//! Whether a phase became faster or slower.

use super::Thresholds;
use crate::report::statistics::Estimate;

/// Noise between processes that one process cannot see, as a fraction. A control removes part of it.
const NOISE_WITH_CONTROL: f64 = 0.08;
const NOISE_WITHOUT_CONTROL: f64 = 0.15;
/// The control mostly feels its own core, while work on all threads waits for the slowest. So such work may follow
/// the control's drift up to this power,
const MOST_SENSITIVITY: f64 = 3.0;
/// but no further than what sharing a core costs.
const SHARED_CORE_SLOWDOWN: f64 = 1.6;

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
    /// Seconds in the calmest stretch: old, then new.
    pub times: [f64; 2],
    /// New time over old, with the machine's drift divided out if that is known.
    pub ratio: Estimate,
    /// The control's new time over its old.
    pub drift: Option<f64>,
    pub verdict: Verdict,
}

/// Samples come as `[old, new]`.
pub fn change(samples: [&[f64]; 2], controls: Option<[&[f64]; 2]>, thresholds: &Thresholds) -> Change {
    let [old, new] = samples.map(Estimate::of_calmest_stretch);
    let times = [old.value, new.value];
    let control = controls.map(|controls| controls.map(Estimate::of_calmest_stretch)).map(|[old, new]| new.over(old));
    let drift = control.map(|control| control.value);
    if samples[0] == samples[1] && drift.is_none_or(|drift| drift == 1.0) {
        // One measurement, read twice.
        return Change { times, ratio: Estimate { value: 1.0, log_margin: 0.0 }, drift, verdict: Verdict::Same };
    }
    let (measured, noise) = match control {
        Some(control) => (without_drift(new.over(old), control), NOISE_WITH_CONTROL),
        None => (new.over(old), NOISE_WITHOUT_CONTROL),
    };
    let ratio = measured.widened(thresholds.noise.unwrap_or(noise).ln_1p());
    Change { times, ratio, drift, verdict: judge(ratio, thresholds.speed) }
}

fn without_drift(ratio: Estimate, drift: Estimate) -> Estimate {
    let logarithm = drift.value.ln();
    let least = logarithm.abs();
    let most = (MOST_SENSITIVITY * least).min(SHARED_CORE_SLOWDOWN.ln()).max(least);
    let effect = Estimate { value: least.midpoint(most).copysign(logarithm).exp(), ..drift };
    ratio.over(effect).widened((most - least) / 2.0)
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
