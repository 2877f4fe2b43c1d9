//! A tensor's matrix, which may hold 16-bit values. They are widened as they are loaded, and rounded as they are stored.

use std::mem::transmute_copy;

use super::{
    matrix::Matrix,
    simd::{MOST_LANES, Narrow, Real, Simd, Vector, lanes, vectorized},
};

/// A [`Matrix`] of `T`, or of 16-bit values where `T` is f32.
#[derive(Clone, Copy)]
pub struct Stored<T> {
    /// Its address counts elements of the stored type.
    matrix: Matrix<T>,
    narrow: Option<Narrow>,
}

/// Compiles the body once for each format, so that it has no test of `$stored`'s in it.
macro_rules! with_format {
    ($stored:ident, $body:expr) => {{
        use $crate::cell::cpu::kernels::simd::Narrow;
        match $stored.narrow() {
            None => {
                let $stored = $stored.known_as(None);
                $body
            }
            Some(Narrow::F16) => {
                let $stored = $stored.known_as(Some(Narrow::F16));
                $body
            }
            Some(Narrow::Bf16) => {
                let $stored = $stored.known_as(Some(Narrow::Bf16));
                $body
            }
        }
    }};
}
pub(crate) use with_format;

impl<T> From<Matrix<T>> for Stored<T> {
    #[inline(always)]
    fn from(matrix: Matrix<T>) -> Self {
        Self { matrix, narrow: None }
    }
}

impl<T: Real> Stored<T> {
    /// The start of a buffer of `elements`.
    pub fn of_narrow(start: *mut u16, elements: usize, stride: usize, narrow: Narrow) -> Self {
        assert_eq!(size_of::<T>(), size_of::<f32>(), "16-bit values are computed in f32");
        Self { matrix: Matrix::new(start, elements, stride).cast(), narrow: Some(narrow) }
    }

    #[inline(always)]
    pub fn narrow(self) -> Option<Narrow> {
        if size_of::<T>() == size_of::<f32>() { self.narrow } else { None }
    }

    /// Makes its own format a constant for the compiler.
    #[inline(always)]
    pub fn known_as(self, narrow: Option<Narrow>) -> Self {
        assert!(self.narrow() == narrow);
        Self { narrow, ..self }
    }

    /// None if its values are 16-bit.
    #[inline(always)]
    pub fn wide(self) -> Option<Matrix<T>> {
        self.narrow().is_none().then_some(self.matrix)
    }

    #[inline(always)]
    pub fn stride(self) -> usize {
        self.matrix.stride
    }

    #[inline(always)]
    pub fn with_stride(self, stride: usize) -> Self {
        Self { matrix: self.matrix.with_stride(stride), ..self }
    }

    #[inline(always)]
    pub fn element_bytes(self) -> usize {
        if self.narrow().is_some() { size_of::<u16>() } else { size_of::<T>() }
    }

    /// As [`Matrix::at`].
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let bytes = (row * self.stride() + column) * self.element_bytes();
        Self { matrix: self.matrix.cast::<u8>().at(0, bytes).cast(), ..self }
    }

    /// As [`Matrix::hint`].
    #[inline(always)]
    pub fn hint(self) -> *const u8 {
        self.matrix.hint().cast()
    }

    /// # Safety
    /// As for [`Matrix::read`].
    #[inline(always)]
    pub unsafe fn read(self) -> T {
        // SAFETY: the caller vouches for the element.
        unsafe {
            match self.narrow() {
                None => self.matrix.read(),
                Some(narrow) => T::of(narrow.widen(self.matrix.cast::<u16>().address(1).read()).into()),
            }
        }
    }

    /// # Safety
    /// As for [`Matrix::load`].
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, simd: S, count: usize) -> Vector<T, S> {
        let lanes = lanes::<T, S>();
        // SAFETY: the caller vouches for the elements. With a narrow format, `T` is f32.
        unsafe {
            let Some(narrow) = self.narrow() else { return self.matrix.load(simd, count) };
            let source = self.matrix.cast::<u16>().address(count.min(lanes));
            if count >= lanes {
                return transmute_copy(&simd.widen(narrow, source));
            }
            let mut padded = [0; MOST_LANES];
            super::simd::copy_few(source, padded.as_mut_ptr(), count);
            transmute_copy(&simd.widen(narrow, padded.as_ptr()))
        }
    }

    /// # Safety
    /// As for [`Matrix::store`].
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, simd: S, vector: Vector<T, S>, count: usize) {
        let lanes = lanes::<T, S>();
        // SAFETY: as in `load`.
        unsafe {
            let Some(narrow) = self.narrow() else { return self.matrix.store::<S>(vector, count) };
            let target = self.matrix.cast::<u16>().address(count.min(lanes));
            if count >= lanes {
                return simd.round(narrow, transmute_copy(&vector), target);
            }
            let mut padded = [0; MOST_LANES];
            simd.round(narrow, transmute_copy(&vector), padded.as_mut_ptr());
            super::simd::copy_few(padded.as_ptr(), target, count)
        }
    }
}

/// # Safety
/// Both are `rows` by `columns`, and this thread alone has those of `target`.
#[inline(never)]
pub unsafe fn copy<T: Real, S: Simd>(simd: S, source: Stored<T>, target: Stored<T>, rows: usize, columns: usize) {
    vectorized!(simd, {
        for row in 0..rows {
            for column in (0..columns).step_by(lanes::<T, S>()) {
                let count = columns - column;
                // SAFETY: each access stops at the last column.
                unsafe { target.at(row, column).store(simd, source.at(row, column).load(simd, count), count) }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::{
        super::simd::{InstructionSet, with_simd},
        *,
    };

    /// Every 16-bit value, and the floats at and on either side of the middle between it and the next.
    fn assert_conversions<S: Simd>(simd: S, narrow: Narrow) {
        let mut all: Vec<u16> = (0..=u16::MAX).collect();
        let mut widened = vec![0.0_f32; all.len()];
        // Rows of 21 have a whole vector and a partial one.
        let columns = 21;
        let rows = all.len() / columns;
        let of_narrow = |bits: &mut [u16]| Stored::<f32>::of_narrow(bits.as_mut_ptr(), bits.len(), columns, narrow);
        let of_wide = |values: &mut [f32]| Matrix::new(values.as_mut_ptr(), values.len(), columns).into();
        // SAFETY: both have that many elements.
        unsafe { copy(simd, of_narrow(&mut all), of_wide(&mut widened), rows, columns) };
        let is_same =
            |first: f32, second: f32| first.to_bits() == second.to_bits() || first.is_nan() && second.is_nan();
        assert!((0..rows * columns).all(|index| is_same(widened[index], narrow.widen(all[index]))));

        for offset in [-1, 0, 1] {
            let middle = |bits: u16| f32::midpoint(narrow.widen(bits), narrow.widen(bits.wrapping_add(1)));
            let near = |bits| f32::from_bits(middle(bits).to_bits().wrapping_add_signed(offset));
            let mut values: Vec<f32> = (0..=u16::MAX).map(near).collect();
            values[..3].copy_from_slice(&[f32::from_bits(u32::MAX), f32::from_bits(0x7f80_0001), f32::MAX]);
            // SAFETY: as above.
            unsafe { copy(simd, of_wide(&mut values), of_narrow(&mut all), rows, columns) };
            for (&value, &found) in values.iter().zip(&all).take(rows * columns) {
                assert!(is_same(narrow.widen(found), narrow.widen(narrow.round(value))), "{value:e} gave {found:#x}");
            }
        }
    }

    #[test]
    fn values_widen_exactly_and_round_to_nearest_even() {
        for (_, set) in InstructionSet::available() {
            with_simd!(set, |simd| [Narrow::F16, Narrow::Bf16].map(|narrow| assert_conversions(simd, narrow)));
        }
    }
}
