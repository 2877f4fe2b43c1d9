use approx::assert_relative_eq;
use lltm::unstable::report::statistics::{Estimate, is_too_noisy, median, quantiles, spread};
use rand::SeedableRng;
use rand_distr::{Distribution, StandardNormal};

#[test]
fn quantiles_interpolate() {
    assert_eq!(quantiles(&[8.0, 1.0, 4.0, 2.0], [0.0, 0.25, 0.5, 0.75, 1.0]), [1.0, 1.75, 3.0, 5.0, 8.0]);
    assert_eq!(spread(&[8.0, 1.0, 4.0, 2.0]), 3.25 / 3.0);
    assert!(median(&[]).is_nan());
}

#[test]
fn three_samples_get_students_interval() {
    let estimate = Estimate::of_median(&[-1f64, 0.0, 1.0].map(f64::exp));
    assert_relative_eq!(estimate.log_margin, 4.302653 / 3f64.sqrt(), max_relative = 1e-5);
    assert!(!Estimate::of_median(&[1.0]).is_bounded());
    assert!(!Estimate::of_median(&[]).is_bounded());
}

#[test]
fn the_interval_covers_the_true_median_though_neighbours_are_correlated() {
    let mut random = rand_pcg::Pcg64::seed_from_u64(1);
    let covers = |_: &usize| {
        let mut state = 0.0;
        let step = |_| {
            let shock: f64 = StandardNormal.sample(&mut random);
            state = 0.8 * state + 0.1 * shock;
            f64::exp(state)
        };
        let estimate = Estimate::of_median(&(0..500).map(step).collect::<Vec<_>>());
        (estimate.low()..estimate.high()).contains(&1.0)
    };
    let covered = (0..400).filter(covers).count();
    assert!((360..=396).contains(&covered), "{covered} of 400");
}

#[test]
fn a_shift_is_noisy_and_a_short_disturbance_is_not() {
    let slow_from = |first: usize| (0..100).map(|run| if run < first { 1.0 } else { 2.0 }).collect::<Vec<_>>();
    assert!(is_too_noisy(&slow_from(50)));
    assert!(!is_too_noisy(&slow_from(90)));
}
