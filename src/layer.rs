//! The cell as a layer: the crate's stable API.

use std::borrow::Borrow;

use tch::{Tensor, nn};

use crate::{
    Error, Result,
    cell::{Cell, Dtype, PerInput},
};

/// A trainable LLTM layer with `F` features and a state of size `S`, in f32, f64, f16 or bf16.
///
/// ```text
/// (i, o, z) = the three S-wide column blocks of [old_h, input] · weightsᵀ + bias
/// new_cell  = old_cell + elu(z) * sigmoid(i)
/// new_h     = tanh(new_cell) * sigmoid(o)
/// ```
///
/// It runs SIMD kernels on the CPU and CUDA kernels on a GPU, and follows its [`nn::VarStore`] to
/// another device or dtype. In 16 bits, sums and the cell state within a sequence are f32.
#[derive(Debug)]
pub struct Lltm {
    weights: Tensor,
    bias: Tensor,
    state_size: i64,
}

impl Lltm {
    /// Adds the variables `weights` and `bias` under `path`, both uniform in ±1/√S.
    ///
    /// # Errors
    /// If `features` is negative, `state_size` is not positive, the store has another dtype, its
    /// device cannot be used, or the variables do not fit in memory.
    pub fn new<'a>(path: impl Borrow<nn::Path<'a>>, features: i64, state_size: i64) -> Result<Self> {
        let path = path.borrow();
        let sizes = state_size.checked_mul(3).zip(state_size.checked_add(features));
        let Some((gates, depth)) = sizes.filter(|_| features >= 0 && state_size >= 1) else {
            return Err(Error::Invalid(format!(
                "{features} features and a state of {state_size}; expected F >= 0 and S >= 1, with 3S and S+F within i64"
            )));
        };
        if Dtype::of(path.kind()).is_none() {
            return Err(Error::Invalid(format!(
                "the variable store is {:?}; expected f32 or f64, or f16 or bf16",
                path.kind()
            )));
        }
        Cell::fastest(path.device())?;
        let bound = (state_size as f64).sqrt().recip();
        let variable = |name, sizes: &[i64]| -> Result<Tensor> {
            let values = Tensor::f_empty(sizes, (path.kind(), path.device()))?.f_uniform_(-bound, bound)?;
            Ok(path.add(name, values, true))
        };
        Ok(Self { weights: variable("weights", &[gates, depth])?, bias: variable("bias", &[1, gates])?, state_size })
    }

    /// `[3S, S+F]`. The first `S` columns multiply `old_h`.
    pub fn weights(&self) -> &Tensor {
        &self.weights
    }

    /// `[1, 3S]`.
    pub fn bias(&self) -> &Tensor {
        &self.bias
    }

    /// `old_h` and `old_cell` for the start of a sequence: `[batch, S]` zeros with the layer's dtype and device.
    ///
    /// # Errors
    /// If `batch` is negative, or the tensors do not fit in memory.
    pub fn zero_state(&self, batch: i64) -> Result<(Tensor, Tensor)> {
        let options = (self.weights.f_kind()?, self.weights.device());
        let zeros = || Tensor::f_zeros([batch, self.state_size], options);
        Ok((zeros()?, zeros()?))
    }

    /// Runs one step or a sequence from the state `old_h` and `old_cell`, each `[B, S]`, and returns
    /// `new_h` and `new_cell`.
    ///
    /// | `input` | `new_h` | `new_cell` |
    /// |---|---|---|
    /// | `[B, F]` | `[B, S]` | `[B, S]` |
    /// | `[T, B, F]` | `[T, B, S]`, of every step | `[B, S]`, of the last step |
    ///
    /// The call is one autograd node, with first derivatives only. One call on a sequence is faster
    /// than a loop over its steps. [`tch::autocast`] does not apply to it.
    ///
    /// # Errors
    /// If a tensor has the wrong shape, dtype or device, or the outputs do not fit in memory.
    pub fn forward(&self, input: &Tensor, old_h: &Tensor, old_cell: &Tensor) -> Result<(Tensor, Tensor)> {
        let cell = Cell::fastest(self.weights.device())?;
        let run = || cell.forward(PerInput { input, weights: &self.weights, bias: &self.bias, old_h, old_cell });
        // The kernels read libtorch's products as the inputs' dtype. tch has autocast for CUDA alone.
        if cell.device().is_cuda() { tch::autocast(false, run) } else { run() }
    }
}
