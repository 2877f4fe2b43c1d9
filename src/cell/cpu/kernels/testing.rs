//! What the kernels' tests share. Unit tests have `Matrix`'s assertions on in every profile, and each buffer here has
//! exactly its size, so they also show that no access leaves its operand.

use super::{
    gates::{ForwardGates, GATES, SLOPES},
    gemm::Blocking,
    matrix::Matrix,
    operands::Operands,
    simd::Real,
};

pub trait Element: Real + Into<f64> {}
impl<T: Real + Into<f64>> Element for T {}

/// Calls `test::<T, _>(simd)` for f32 and f64, on every instruction set of this CPU.
macro_rules! for_each_set_and_type {
    ($test:ident) => {{
        use $crate::cell::cpu::kernels::simd::{InstructionSet, with_simd};
        for (_, set) in InstructionSet::available() {
            with_simd!(set, |simd| {
                $test::<f32, _>(simd);
                $test::<f64, _>(simd);
            })
        }
    }};
}
pub(crate) use for_each_set_and_type;

/// Blocks that hold all of a test's operands, and blocks that cut them in every direction.
pub const BLOCKINGS: [Blocking; 2] = [
    Blocking { kc: 256, nc: None, block_bytes: 1 << 20, streams: false },
    Blocking { kc: 8, nc: None, block_bytes: 2 << 10, streams: true },
];

pub struct Buffer<T> {
    values: Vec<T>,
    columns: usize,
}

impl<T: Element> Buffer<T> {
    pub fn of(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f64) -> Self {
        let values = (0..rows * columns).map(|index| T::of(value(index / columns, index % columns)));
        Self { values: values.collect(), columns }
    }

    /// Small multiples of 1/8, whose products and sums are exact.
    pub fn exact(rows: usize, columns: usize, seed: usize) -> Self {
        let scrambled = |index: usize| (index + seed).wrapping_mul(0x9e37_79b9) >> 13;
        Self::of(rows, columns, |row, column| (scrambled(row * columns + column) % 7) as f64 / 8.0 - 0.375)
    }

    pub fn unwritten(rows: usize, columns: usize) -> Self {
        Self::of(rows, columns, |_, _| f64::NAN)
    }

    pub fn matrix(&mut self) -> Matrix<T> {
        Matrix::new(self.values.as_mut_ptr(), self.values.len(), self.columns)
    }

    pub fn get(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.columns + column].into()
    }

    #[track_caller]
    pub fn assert_near(&self, expected: impl Fn(usize, usize) -> f64, tolerance: f64, what: &str) {
        for (row, column) in (0..self.values.len()).map(|index| (index / self.columns, index % self.columns)) {
            let found = self.get(row, column);
            let expected = expected(row, column);
            assert!((found - expected).abs() <= tolerance, "{what}: {found} at [{row}, {column}], not {expected}");
        }
    }
}

/// Holds a kernel of one step forward, which gets the batch's size, to the equations.
pub fn assert_step_is_right<T: Element>(kernel: impl Fn(&Operands<T>, usize, &ForwardGates<T>)) {
    let small = (1..=9).map(|batch| [batch, 5, 19]);
    for [batch, features, state] in small.chain([[1, 0, 1], [16, 32, 16], [35, 17, 101], [67, 3, 8]]) {
        let mut old_h = Buffer::<T>::exact(batch, state, 1);
        let mut old_cell = Buffer::<T>::exact(batch, state, 2);
        let mut input = Buffer::<T>::exact(batch, features, 3);
        let mut bias = Buffer::<T>::exact(1, GATES * state, 4);
        let mut weights = Buffer::<T>::exact(GATES * state, state + features, 5);
        let [mut new_h, mut new_cell, mut saved] = [1, 1, SLOPES].map(|n| Buffer::<T>::unwritten(batch, n * state));
        let operands = Operands {
            state,
            features,
            old_h: old_h.matrix().into(),
            input: input.matrix().into(),
            weights: weights.matrix().into(),
        };
        let gates = ForwardGates {
            state,
            bias: bias.matrix().with_stride(0).into(),
            old_cell: old_cell.matrix().into(),
            new_h: new_h.matrix().into(),
            new_cell: new_cell.matrix().into(),
            saved: Some(saved.matrix()),
        };
        kernel(&operands, batch, &gates);

        let joined = |row, k| if k < state { old_h.get(row, k) } else { input.get(row, k - state) };
        let gate = |row, index| {
            (0..state + features).fold(bias.get(0, index), |sum, k| sum + joined(row, k) * weights.get(index, k))
        };
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let elu = |x: f64| if x > 0.0 { x } else { x.exp_m1() };
        let cell =
            |row, column| old_cell.get(row, column) + sigmoid(gate(row, column)) * elu(gate(row, 2 * state + column));
        let what = format!("{batch}x{features}x{state}");
        new_cell.assert_near(cell, 1e-5, &what);
        new_h.assert_near(|row, column| cell(row, column).tanh() * sigmoid(gate(row, state + column)), 1e-5, &what);
        saved.assert_near(|_, _| 0.0, 100.0, "every slope is written");
    }
}
