//! Sums of rows: the bias's gradient, and the threads' parts of a gradient.

use super::{
    matrix::Matrix,
    simd::{Real, Simd, lanes, splat, vectorized},
    stored::Stored,
};

/// This many rows are summed across a block of columns before the next, so that their cache lines are used up while they
/// are in L1. Summing in groups also has less rounding error.
const GROUP: usize = 16;
/// The vectors in a block of columns.
const BLOCK: usize = 64;

/// `target` = the sum of the rows of `terms`, or with `accumulate` that is added to it.
///
/// # Safety
/// `terms` is `rows` by `columns`, `rows` is not 0, and this thread alone has that many columns of `target`.
#[inline(never)]
pub unsafe fn sum_rows<T: Real, S: Simd>(
    simd: S,
    target: Stored<T>,
    terms: Matrix<T>,
    rows: usize,
    columns: usize,
    accumulate: bool,
) {
    vectorized!(simd, {
        let lanes = lanes::<T, S>();
        let zero = splat::<T, S>(simd, 0.0);
        let mut totals = [zero; BLOCK];
        for first_column in (0..columns).step_by(BLOCK * lanes) {
            for first in (0..rows).step_by(GROUP) {
                for (total, column) in totals.iter_mut().zip((first_column..columns).step_by(lanes)) {
                    let count = columns - column;
                    let mut sum = zero;
                    // SAFETY: each access stops at the last column.
                    unsafe {
                        for row in first..rows.min(first + GROUP) {
                            sum = sum + terms.at(row, column).load(simd, count);
                        }
                        if first > 0 {
                            sum = sum + *total;
                        } else if accumulate {
                            sum = sum + target.at(0, column).load(simd, count);
                        }
                        if first + GROUP < rows { *total = sum } else { target.at(0, column).store(simd, sum, count) }
                    }
                }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Buffer, Element, for_each_set_and_type},
        *,
    };

    #[test]
    fn rows_are_summed_across_groups() {
        fn test<T: Element, S: Simd>(simd: S) {
            for (rows, columns) in [(1, 1), (16, 32), (35, 21), (17, 1100)] {
                let mut terms = Buffer::<T>::exact(rows, columns, 1);
                let mut target = Buffer::unwritten(1, columns);
                for (accumulate, times) in [(false, 1.0), (true, 2.0)] {
                    // SAFETY: the buffers have these sizes.
                    unsafe { sum_rows(simd, target.matrix().into(), terms.matrix(), rows, columns, accumulate) };
                    target.assert_near(
                        |_, column| (0..rows).map(|row| times * terms.get(row, column)).sum(),
                        0.0,
                        "a sum",
                    );
                }
            }
        }
        for_each_set_and_type!(test);
    }
}
