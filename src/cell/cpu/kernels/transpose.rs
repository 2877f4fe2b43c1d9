//! Transposition in registers.

use super::{
    matrix::Matrix,
    simd::{Lanes, MOST_LANES, Real, Simd, Vector, lanes, splat, vectorized},
    stored::{Stored, with_format},
};

/// Writes `rows` by `columns` elements of `source`, transposed and padded with zeros, as `columns` whole vectors.
///
/// # Safety
/// `rows` is at most the lanes, those elements exist, and no other thread has those of `target`.
#[inline(never)]
pub unsafe fn strip<T: Real, S: Simd>(simd: S, source: Stored<T>, target: Matrix<T>, rows: usize, columns: usize) {
    vectorized!(simd, {
        let lanes = lanes::<T, S>();
        with_format!(
            source,
            for start in (0..columns).step_by(lanes) {
                let source = source.at(0, start);
                let target = target.at(start, 0);
                // SAFETY: the square is cut to the strip's edges. Constant sizes give the common case its own code.
                unsafe {
                    if rows == lanes && columns - start >= lanes {
                        square(simd, source, target, lanes, lanes);
                    } else {
                        edge(simd, source, target, rows, lanes.min(columns - start));
                    }
                }
            }
        )
    })
}

/// A partial square. Inlined, it would be merged with the code for whole squares, which would lose its constant sizes.
///
/// # Safety
/// As for [`square`].
#[inline(never)]
unsafe fn edge<T: Real, S: Simd>(simd: S, source: Stored<T>, target: Matrix<T>, rows: usize, columns: usize) {
    // SAFETY: the caller vouches for these elements.
    vectorized!(simd, unsafe { square(simd, source, target, rows, columns) })
}

/// # Safety
/// As for [`strip`], and `columns` is at most the lanes too.
#[inline(always)]
unsafe fn square<T: Real, S: Simd>(simd: S, source: Stored<T>, target: Matrix<T>, rows: usize, columns: usize) {
    let lanes = lanes::<T, S>();
    let mut square: [Vector<T, S>; MOST_LANES] = [splat::<T, S>(simd, 0.0); MOST_LANES];
    for (row, vector) in square[..rows].iter_mut().enumerate() {
        // SAFETY: the caller vouches for these elements.
        *vector = unsafe { source.at(row, 0).load(simd, columns) };
    }
    // Each perfect shuffle moves one bit of the row number into the lane number.
    for _ in 0..lanes.ilog2() {
        let before = square;
        for row in 0..lanes / 2 {
            (square[2 * row], square[2 * row + 1]) = before[row].interleave(before[row + lanes / 2]);
        }
    }
    for (column, &vector) in square[..columns].iter().enumerate() {
        // SAFETY: as above.
        unsafe { target.at(column, 0).store::<S>(vector, lanes) }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Buffer, Element, for_each_set_and_type},
        *,
    };

    #[test]
    fn a_strip_of_any_height_is_transposed_and_padded() {
        fn test<T: Element, S: Simd>(simd: S) {
            let lanes = lanes::<T, S>();
            for (rows, columns) in (1..=lanes).flat_map(|rows| [1, lanes, 2 * lanes + 1].map(|columns| (rows, columns)))
            {
                let mut source = Buffer::<T>::of(rows, columns, |row, column| (1 + row * columns + column) as f64);
                let mut target = Buffer::unwritten(columns, lanes);
                // SAFETY: the buffers have these sizes.
                unsafe { strip(simd, source.matrix().into(), target.matrix(), rows, columns) };
                target.assert_near(
                    |column, row| if row < rows { source.get(row, column) } else { 0.0 },
                    0.0,
                    "a strip",
                );
            }
        }
        for_each_set_and_type!(test);
    }
}
