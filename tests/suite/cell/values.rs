//! Values at which other implementations go wrong. The expected ones are from PyTorch's f64 autograd.

use approx::relative_eq;
use lltm::unstable::check::values;

use super::*;

/// z, then `new_h`, `new_cell` and `d_bias[2]`.
const ROWS: [(f64, [f64; 3]); 8] = [
    (0.0, [0.0, 0.0, 0.75]),
    (-2e-8, [-4.99999995e-9, -9.9999999e-9, 0.749999985]),
    (-1e-6, [-2.499998750000208e-7, -4.999997500000834e-7, 0.7499992500003125]),
    (0.1, [0.02497918747893999, 0.05, 0.749376040192892]),
    (89.0, [0.5, 44.5, 0.5]),
    (1000.0, [0.5, 500.0, 0.5]),
    (f64::INFINITY, [0.5, f64::INFINITY, 0.5]),
    (f64::NAN, [f64::NAN; 3]),
];

#[test]
fn hard_values_are_right_to_a_few_ulp() {
    for cell in every_variant() {
        for (dtype, (z, expected)) in DTYPES.into_iter().flat_map(|dtype| ROWS.map(|row| (dtype, row))) {
            let case = generate(Shape::new(1, 1, 1), dtype, Values::Candidate(z), 0).unwrap();
            let leaves = leaves(&cell, &case);
            let (new_h, new_cell) = cell.forward(inputs(&leaves)).unwrap();
            (&new_h + &new_cell).sum(None).backward();
            let found =
                [new_h, new_cell, leaves["bias"].grad()].map(|tensor| *values(&tensor).unwrap().last().unwrap());
            for (found, expected) in found.into_iter().zip(expected) {
                let is_close = relative_eq!(found, expected, epsilon = 0.0, max_relative = 4.0 * dtype.epsilon());
                let is_right = is_close || (found.is_nan() && expected.is_nan());
                assert!(is_right, "{:?} in {dtype} at z = {z}: {found}, not {expected}", cell.identity());
            }
        }
    }
}
