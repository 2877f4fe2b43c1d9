//! Forward for batches that fill a vector, but are cheaper to transpose than the weights. The batch is B of a GEMM,
//! with a row in each lane. The weights are A, and are read in place.

use std::ops::Range;

use super::{
    gates::{Epilogue, GATES},
    gemm::{Blocking, Gemm, OperandA, OperandB, even_pieces},
    operands::{Operands, Segment},
    scratch::with_scratch,
    simd::{Real, Simd, lanes},
    transpose,
};

/// The state columns that are finished together. It is whole vectors, and whole tiles of 4, 6 or 8 rows.
const COLUMNS_AT_ONCE: usize = 96;

/// The most vectors of batch rows in a micro-panel.
pub const fn most_vectors<S: Simd>() -> usize {
    if S::REGISTERS == 32 { 4 } else { 2 }
}

/// # Safety
/// The operands and the epilogue have these rows and columns, and no other thread has them.
pub unsafe fn step<T: Real, S: Simd>(
    simd: S,
    operands: &Operands<T>,
    blocking: Blocking,
    rows: Range<usize>,
    columns: Range<usize>,
    epilogue: &impl Epilogue<T>,
) {
    let lanes = lanes::<T, S>();
    let depth = operands.depth();
    let Some(vectors) = even_pieces(0..rows.len().div_ceil(lanes), most_vectors::<S>()).next() else { return };
    let (vectors, nr) = (vectors.len(), vectors.len() * lanes);
    let panels = (blocking.block_bytes / size_of::<T>() / (depth * nr)).clamp(1, rows.len().div_ceil(nr));
    let height = panels * nr;
    let b_elements = depth * height;
    let c_elements = GATES * COLUMNS_AT_ONCE * height;
    // With one micro-panel no part of A is read twice, so shorter runs of k would gain nothing.
    let blocking = Blocking { kc: if panels == 1 { depth } else { blocking.kc }, nc: Some(height), ..blocking };
    with_scratch(1, b_elements + c_elements + lanes * GATES * COLUMNS_AT_ONCE, |scratch| {
        let b = OperandB::packed::<S>(scratch, vectors, depth);
        let by_column = scratch.at(0, b_elements).with_stride(height);
        let by_row = scratch.at(0, b_elements + c_elements).with_stride(GATES * COLUMNS_AT_ONCE);
        for first_row in rows.clone().step_by(height) {
            let end = rows.end.min(first_row + height);
            let row_vectors = (first_row..end).step_by(lanes).map(|row| row..end.min(row + lanes)).enumerate();
            // SAFETY: these rows and columns are the caller's, and the scratch has room for `height` rows.
            unsafe {
                for (index, rows) in row_vectors.clone() {
                    let target = b.panel(index / vectors).at(0, index % vectors * lanes);
                    for Segment { matrix, width, offset } in operands.segments(&(0..depth)) {
                        transpose::strip(simd, matrix.at(rows.start, 0), target.at(offset, 0), rows.len(), width);
                    }
                }
                for first in columns.clone().step_by(COLUMNS_AT_ONCE) {
                    let m = COLUMNS_AT_ONCE.min(columns.end - first);
                    let of_gate = |gate| by_column.at(gate * COLUMNS_AT_ONCE, 0);
                    for gate in 0..GATES {
                        let a = OperandA::row_major(operands.weights.at(gate * operands.state + first, 0));
                        let n = (end - first_row).next_multiple_of(lanes);
                        Gemm { m, n, k: depth, a, b, c: of_gate(gate).into(), addend: None }.run(simd, blocking);
                    }
                    for (index, rows) in row_vectors.clone() {
                        for column in (0..m).step_by(lanes) {
                            for gate in 0..GATES {
                                let source = of_gate(gate).at(column, index * lanes);
                                let target = by_row.at(0, GATES * column + gate * lanes);
                                transpose::strip(simd, source.into(), target, lanes.min(m - column), lanes);
                            }
                        }
                        epilogue.run(simd, rows, first..first + m, by_row);
                    }
                }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{BLOCKINGS, Element, assert_step_is_right, for_each_set_and_type},
        *,
    };

    #[test]
    fn a_step_is_right_in_one_block_or_many() {
        fn test<T: Element, S: Simd>(simd: S) {
            for blocking in BLOCKINGS {
                // SAFETY: these are all the rows and columns of the test's buffers.
                assert_step_is_right::<T>(|operands, batch, gates| unsafe {
                    step(simd, operands, blocking, 0..batch, 0..gates.state, gates)
                });
            }
        }
        for_each_set_and_type!(test);
    }
}
