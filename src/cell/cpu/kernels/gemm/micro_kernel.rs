//! A tile of C, of MR rows by NR columns, is summed in registers.

use super::{
    super::{
        matrix::Matrix,
        prefetch::{self, LINE_BYTES, Prefetch, STEPS_BETWEEN},
        scratch::with_scratch,
        simd::{Lanes, MOST_LANES, Narrow, Real, Simd, Vector, lanes, spilled, splat, vectorized, with_count},
        stored::{Stored, with_format},
    },
    Gemm, Layout, copy_padded,
};

/// B comes from L2, and is asked for this many steps before it is used.
const STEPS_AHEAD: usize = 8;
/// A tile of fewer steps ends before a line of C could arrive.
const PREFETCH_C_FROM_K: usize = 32;

/// The most rows of a tile that is `vectors` wide. It leaves a register for each vector of B and one for A, without
/// which the compiler would spill the sums. More than 8 rows of A can compete for one set of L1.
pub const fn mr<S: Simd>(vectors: usize) -> usize {
    let most = (S::REGISTERS - vectors - 1) / vectors;
    if most < 8 { most } else { 8 }
}

/// How B is stored, as a constant for the compiler.
trait Format {
    const NARROW: Option<Narrow>;
}

struct Wide;
struct InF16;
struct InBf16;

impl Format for Wide {
    const NARROW: Option<Narrow> = None;
}

impl Format for InF16 {
    const NARROW: Option<Narrow> = Some(Narrow::F16);
}

impl Format for InBf16 {
    const NARROW: Option<Narrow> = Some(Narrow::Bf16);
}

impl<T: Real> Gemm<T> {
    /// All of C, row by row. With one step of k there is nothing to sum, and tiles would only scatter the stores.
    ///
    /// # Safety
    /// As for [`run`](Self::run). `k` is 1, there is no addend, and B is not in micro-panels.
    #[inline(never)]
    pub unsafe fn outer_product<S: Simd>(&self, simd: S) {
        let Self { m, n, a, b, c, .. } = *self;
        with_scratch(1, n.next_multiple_of(MOST_LANES), |row_of_b| {
            // SAFETY: B is one row, for which the scratch has room, and each store stops at the last column.
            vectorized!(simd, unsafe {
                let lanes = lanes::<T, S>();
                copy_padded(simd, b.rows, row_of_b, 1, n);
                with_format!(c, {
                    for row in 0..m {
                        let factor: Vector<T, S> = Lanes::splat(simd, a.at(row, 0).rows.read());
                        let (c, whole) = (c.at(row, 0), n / lanes);
                        for index in 0..whole {
                            c.at(0, index * lanes).store(
                                simd,
                                factor * row_of_b.at(0, index * lanes).load(simd, lanes),
                                lanes,
                            );
                        }
                        if n % lanes > 0 {
                            c.at(0, whole * lanes).store(
                                simd,
                                factor * row_of_b.at(0, whole * lanes).load(simd, lanes),
                                n % lanes,
                            );
                        }
                    }
                })
            })
        })
    }

    /// All of C, which has no more rows than a tile.
    ///
    /// # Safety
    /// As for [`run`](Self::run). `m` is from 1 to [`mr`] of B's micro-panel, and B is readable in whole vectors. A is not 16-bit,
    /// and B is so only beside a row-major A.
    pub unsafe fn row_of_tiles<S: Simd>(&self, simd: S, prefetch: &mut Prefetch) {
        macro_rules! by_height {
            ($($mr:literal)*) => {
                match (self.m, self.a.layout, self.b.rows.narrow()) {
                    $(($mr, Layout::RowMajor, None) => self.tiles::<S, $mr, false, Wide>(simd, prefetch),)*
                    $(($mr, Layout::RowMajor, Some(Narrow::F16)) => self.tiles::<S, $mr, false, InF16>(simd, prefetch),)*
                    $(($mr, Layout::RowMajor, Some(Narrow::Bf16)) => self.tiles::<S, $mr, false, InBf16>(simd, prefetch),)*
                    $(($mr, Layout::Transposed, None) => self.tiles::<S, $mr, true, Wide>(simd, prefetch),)*
                    _ => unreachable!("a tile of {} rows", self.m),
                }
            };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { by_height!(1 2 3 4 5 6 7 8) }
    }

    /// # Safety
    /// As for [`row_of_tiles`](Self::row_of_tiles), with A and C of `MR` rows.
    #[inline(never)]
    unsafe fn tiles<S: Simd, const MR: usize, const A_IS_TRANSPOSED: bool, B: Format>(
        &self,
        simd: S,
        prefetch: &mut Prefetch,
    ) {
        vectorized!(simd, {
            let lanes = lanes::<T, S>();
            let mut rest = *self;
            (rest.a.rows, rest.b.rows) = (rest.a.rows.known_as(None), rest.b.rows.known_as(B::NARROW));
            while rest.n > 0 {
                let vectors_left = rest.n.div_ceil(lanes);
                // With few rows, only a tile wider than a micro-panel has enough sums to hide the latency of a
                // multiply-add.
                let may_widen = !A_IS_TRANSPOSED && MR <= 2 && rest.b.panel_stride == rest.b.vectors * lanes;
                let vectors = match vectors_left {
                    8.. if may_widen && MR == 1 => 8,
                    4.. if may_widen => 4,
                    _ => vectors_left.min(rest.b.vectors),
                };
                // SAFETY: the tile lies within C, and B has that many whole vectors.
                unsafe {
                    match vectors {
                        1 => rest.tile::<S, MR, 1, A_IS_TRANSPOSED>(simd, prefetch),
                        2 if MR <= mr::<S>(2) => rest.tile::<S, MR, 2, A_IS_TRANSPOSED>(simd, prefetch),
                        3 if MR <= mr::<S>(3) => rest.tile::<S, MR, 3, A_IS_TRANSPOSED>(simd, prefetch),
                        4 if MR <= mr::<S>(4) => rest.tile::<S, MR, 4, A_IS_TRANSPOSED>(simd, prefetch),
                        8 if MR == 1 => rest.tile::<S, MR, 8, A_IS_TRANSPOSED>(simd, prefetch),
                        _ => unreachable!("a tile too large for the registers"),
                    }
                }
                rest.b.rows = rest.b.rows.at(0, if may_widen { vectors * lanes } else { rest.b.panel_stride });
                rest.addend = rest.addend.map(|addend| addend.at(0, vectors * lanes));
                (rest.c, rest.n) = (rest.c.at(0, vectors * lanes), rest.n.saturating_sub(vectors * lanes));
            }
        })
    }

    /// The first tile of C: `MR` rows by `VECTORS` vectors, or by `n` columns if that is fewer.
    ///
    /// # Safety
    /// A and C have `MR` rows, B has `k` rows of `VECTORS` whole vectors, and `n` reaches into the last of those. No
    /// other thread uses the tile.
    #[inline(always)]
    unsafe fn tile<S: Simd, const MR: usize, const VECTORS: usize, const A_IS_TRANSPOSED: bool>(
        self,
        simd: S,
        prefetch: &mut Prefetch,
    ) {
        let lanes = lanes::<T, S>();
        let Self { c, addend, n, k, .. } = self;
        let a = self.a.rows;
        let b = self.b.rows;
        let mut sums = [[splat::<T, S>(simd, 0.0); VECTORS]; MR];
        // SAFETY: the caller vouches for the operands, and writes stop at the last column.
        unsafe {
            if k >= PREFETCH_C_FROM_K {
                let awaited = addend.map_or(c, Stored::from);
                let lines = if S::OUTRUNS_MEMORY { VECTORS } else { 1 };
                for row in 0..MR {
                    for index in VECTORS - lines..VECTORS {
                        prefetch::into_l1(awaited.at(row, (index + 1) * lanes - 1).hint());
                    }
                }
            }
            let mut step = 0;
            while step < k {
                let mut end = k;
                if S::OUTRUNS_MEMORY {
                    prefetch.advance();
                    end = k.min(step + STEPS_BETWEEN);
                }
                while step < end {
                    if MR >= 4 && (S::OUTRUNS_MEMORY || !A_IS_TRANSPOSED) {
                        for line in 0..(VECTORS * lanes * b.element_bytes()).div_ceil(LINE_BYTES) {
                            prefetch::into_l1(b.at(step + STEPS_AHEAD, line * LINE_BYTES / b.element_bytes()).hint());
                        }
                    }
                    let column = if A_IS_TRANSPOSED { a.at(step, 0).with_stride(1) } else { a.at(0, step) };
                    rank_1_update(simd, &mut sums, column, b.at(step, 0));
                    step += 1;
                }
            }
            // The weights' gradient has few steps of k in a small batch, and then its stores take most of the time.
            let rounds_inline = A_IS_TRANSPOSED && MR * VECTORS >= S::REGISTERS / 2;
            if n < VECTORS * lanes || (c.wide().is_none() && !rounds_inline) {
                return store_any_tile::<T, S>(simd, spilled(&sums).as_flattened(), VECTORS, c, addend, n);
            }
            if let Some(addend) = addend {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = *sum + addend.at(row, index * lanes).load(simd, lanes);
                    }
                }
            }
            with_format!(c, {
                for (row, sums) in sums.iter().enumerate() {
                    for (index, &sum) in sums.iter().enumerate() {
                        c.at(row, index * lanes).store(simd, sum, lanes);
                    }
                }
            })
        }
    }
}

/// Adds the outer product of the first column of `a` and the first row of `b` to the sums.
///
/// # Safety
/// That column has `MR` elements, and that row has `VECTORS` whole vectors.
#[inline(always)]
unsafe fn rank_1_update<T: Real, S: Simd, const MR: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; VECTORS]; MR],
    a: Stored<T>,
    b: Stored<T>,
) {
    let lanes = lanes::<T, S>();
    let mut vectors = [splat::<T, S>(simd, 0.0); VECTORS];
    for (index, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller vouches for this row of `b`.
        *vector = unsafe { b.at(0, index * lanes).load(simd, lanes) };
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller vouches for this column of `a`.
        let factor: Vector<T, S> = Lanes::splat(simd, unsafe { a.at(row, 0).read() });
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = factor.mul_add(vector, *sum);
        }
    }
}

/// Stores a tile of `vectors` vectors a row, which is 16-bit or whose last vector is partial. It is out of line and
/// shared by all tile sizes: such stores take so much code that, inlined, they would push the sums out of registers.
///
/// # Safety
/// `c` and `addend` have the tile's rows and `n` columns, which reach into the last vector. No other thread uses them.
#[inline(never)]
unsafe fn store_any_tile<T: Real, S: Simd>(
    simd: S,
    sums: &[Vector<T, S>],
    vectors: usize,
    c: Stored<T>,
    addend: Option<Matrix<T>>,
    n: usize,
) {
    vectorized!(
        simd,
        with_format!(c, {
            let lanes = lanes::<T, S>();
            for index in 0..vectors {
                let column = index * lanes;
                with_count!(n - column, lanes, |count| {
                    let (mut row, mut place) = (0, index);
                    while let Some(&(mut sum)) = sums.get(place) {
                        // SAFETY: the caller vouches for `n` elements in each row.
                        unsafe {
                            if let Some(addend) = addend {
                                sum = sum + addend.at(row, column).load(simd, count);
                            }
                            c.at(row, column).store(simd, sum, count)
                        }
                        (row, place) = (row + 1, place + vectors);
                    }
                })
            }
        })
    )
}
