//! Forward for large batches and for sequences. The weights are B of a GEMM. Those of one vector of state columns are
//! transposed into a micro-panel, so that a tile holds all three gates of those columns.

use std::ops::Range;

use super::{
    gates::{Epilogue, GATES},
    gemm::{Blocking, Gemm, OperandA, OperandB, Upcoming, even_pieces, mr, row_tiles},
    operands::Operands,
    prefetch::Prefetch,
    scratch::with_scratch,
    simd::{Real, Simd, lanes},
    transpose,
};

/// Where k takes several blocks, the sums of this many rows are kept between them.
const MC: usize = 512;

/// The elements of one vector of columns' micro-panel.
pub fn panel_elements<T: Real, S: Simd>(depth: usize) -> usize {
    depth * GATES * lanes::<T, S>()
}

/// Some of the depth of `[old_h, input]`, times the transposed weights.
#[derive(Clone)]
pub struct Product<T> {
    pub operands: Operands<T>,
    pub depth: Range<usize>,
    /// The micro-panels of all columns, if they have been packed for many steps.
    pub packed: Option<OperandB<T>>,
    pub blocking: Blocking,
    /// To start with the last columns, whose weights the step before left in cache.
    pub is_reversed: bool,
}

/// What is in L2 at one time.
#[derive(Clone)]
struct Block {
    columns: Range<usize>,
    depth: Range<usize>,
}

impl<T: Real> Product<T> {
    /// Packs the micro-panels of some columns, which start at a whole vector, into the first ones of `target`.
    ///
    /// # Safety
    /// The weights have these columns and this depth, and this thread alone has those micro-panels.
    pub unsafe fn pack<S: Simd>(&self, simd: S, columns: Range<usize>, depth: Range<usize>, target: OperandB<T>) {
        let lanes = lanes::<T, S>();
        let Operands { weights, state, .. } = self.operands;
        for gate in 0..GATES {
            for (panel, column) in columns.clone().step_by(lanes).enumerate() {
                let source = weights.at(gate * state + column, depth.start);
                let target = target.panel(panel);
                let count = lanes.min(columns.end - column);
                // SAFETY: the strip stops at this gate's last row.
                unsafe { transpose::strip(simd, source, target.at(0, gate * lanes), count, depth.len()) }
            }
        }
    }

    /// # Safety
    /// The operands and the epilogue have these rows and columns, which start at a whole vector, and no other thread has
    /// them. The depth is not empty.
    pub unsafe fn run<S: Simd>(&self, simd: S, rows: Range<usize>, columns: Range<usize>, epilogue: &impl Epilogue<T>) {
        if rows.is_empty() || columns.is_empty() {
            return;
        }
        let lanes = lanes::<T, S>();
        let mr = mr::<S>(GATES);
        let kc = self.depth.len().min(self.blocking.kc);
        let vectors = columns.start / lanes..columns.end.div_ceil(lanes);
        let most_panels =
            (self.blocking.block_bytes / size_of::<T>() / panel_elements::<T, S>(kc)).clamp(1, vectors.len());
        let keeps_sums = kc < self.depth.len();
        let a_stride = Operands::<T>::gathered_stride(kc);
        let c_stride = most_panels * GATES * lanes;
        let a_elements = mr * a_stride;
        let c_elements = if keeps_sums { MC.min(rows.len()) } else { mr } * c_stride;
        let b_elements = if self.packed.is_some() { 0 } else { most_panels * panel_elements::<T, S>(kc) };
        with_scratch(1, a_elements + c_elements + b_elements, |scratch| {
            let a = scratch.with_stride(a_stride);
            let c = scratch.at(0, a_elements).with_stride(c_stride);
            for rows in even_pieces(rows.clone(), if keeps_sums { MC } else { usize::MAX }) {
                let mut groups = even_pieces(vectors.clone(), most_panels);
                let groups = std::iter::from_fn(|| if self.is_reversed { groups.next_back() } else { groups.next() });
                let groups = groups.map(|vectors| vectors.start * lanes..columns.end.min(vectors.end * lanes));
                let by_depth = |columns: Range<usize>| {
                    even_pieces(self.depth.clone(), kc).map(move |depth| Block { columns: columns.clone(), depth })
                };
                let mut blocks = groups.flat_map(by_depth).peekable();
                let mut prefetch = Prefetch::nothing();
                while let Some(block) = blocks.next() {
                    let Block { columns, depth } = &block;
                    let panels = columns.len().div_ceil(lanes);
                    let is_last = depth.end == self.depth.end;
                    let b = self.packed_block::<S>(&block).unwrap_or_else(|| {
                        let b = OperandB::packed::<S>(scratch.at(0, a_elements + c_elements), GATES, depth.len());
                        // SAFETY: the scratch has room for a block.
                        unsafe { self.pack(simd, columns.clone(), depth.clone(), b) };
                        b
                    });
                    for tile in row_tiles(rows.clone(), mr) {
                        if S::OUTRUNS_MEMORY && self.blocking.streams {
                            prefetch.clear();
                            for upcoming in blocks.peek().into_iter().flat_map(|next| self.extent::<S>(next)) {
                                let share = tile.start - rows.start..tile.end - rows.start;
                                upcoming.add_share(&mut prefetch, &share, rows.len());
                            }
                            for segment in self.operands.segments(depth) {
                                prefetch.add(
                                    segment.matrix.at(tile.end, 0),
                                    mr.min(rows.end - tile.end),
                                    segment.width,
                                );
                            }
                            if is_last {
                                epilogue.prefetch(&mut prefetch, tile.clone(), columns.clone());
                            }
                            prefetch.spread_over(panels, depth.len());
                        }
                        let c = if keeps_sums { c.at(tile.start - rows.start, 0) } else { c };
                        let m = tile.len();
                        let n = panels * GATES * lanes;
                        let k = depth.len();
                        let addend = (depth.start > self.depth.start).then_some(c);
                        // SAFETY: the tile lies within the caller's rows and columns, and the scratch has room for it.
                        unsafe {
                            self.operands.gather(simd, tile.clone(), depth, a);
                            Gemm { m, n, k, a: OperandA::row_major(a), b, c: c.into(), addend }
                                .row_of_tiles(simd, &mut prefetch);
                            if is_last {
                                epilogue.run(simd, tile, columns.clone(), c);
                            }
                        }
                    }
                }
            }
        })
    }

    fn packed_block<S: Simd>(&self, Block { columns, depth }: &Block) -> Option<OperandB<T>> {
        self.packed.map(|packed| packed.starting_at(depth.start - self.depth.start, columns.start / lanes::<T, S>()))
    }

    /// Where a block's weights are read from.
    fn extent<S: Simd>(&self, block: &Block) -> impl Iterator<Item = Upcoming<T>> {
        let Block { columns, depth } = block;
        let Operands { weights, state, .. } = self.operands;
        let packed = self.packed_block::<S>(block).map(|packed| Upcoming {
            matrix: packed.panel(0).with_stride(panel_elements::<T, S>(self.depth.len())).into(),
            rows: columns.len().div_ceil(lanes::<T, S>()),
            columns: panel_elements::<T, S>(depth.len()),
        });
        let of_gate = move |gate| Upcoming {
            matrix: weights.at(gate * state + columns.start, depth.start),
            rows: columns.len(),
            columns: depth.len(),
        };
        packed.into_iter().chain((0..if packed.is_some() { 0 } else { GATES }).map(of_gate))
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{BLOCKINGS, Element, assert_step_is_right, for_each_set_and_type},
        *,
    };

    #[test]
    fn a_step_is_right_in_one_block_or_many_and_in_either_order() {
        fn test<T: Element, S: Simd>(simd: S) {
            for (blocking, is_reversed) in BLOCKINGS.into_iter().flat_map(|one| [(one, false), (one, true)]) {
                assert_step_is_right::<T>(|&operands, batch, gates| {
                    let product = Product { operands, depth: 0..operands.depth(), packed: None, blocking, is_reversed };
                    // SAFETY: these are all the rows and columns of the test's buffers.
                    unsafe { product.run(simd, 0..batch, 0..gates.state, gates) }
                });
            }
        }
        for_each_set_and_type!(test);
    }
}
