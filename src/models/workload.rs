//! What one run of a model is.

use tch::{TchError, Tensor};

use crate::{
    Error, Result,
    timing::{Stopwatch, Workload},
};

/// Train-mode forward.
pub const FORWARD: &str = "forward";
/// Backward from an all-ones gradient.
pub const BACKWARD: &str = "backward";
/// A whole step: forward, the loss `sum(output - 1)`, backward.
pub const TRAIN: &str = "train";
/// Eval-mode forward with gradients off.
pub const INFERENCE: &str = "inference";

pub trait Model {
    fn set_train(&mut self, train: bool) -> Result<()>;
    /// Every tensor of the output.
    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
    fn parameters(&self) -> Result<Vec<Tensor>>;
    /// How many runs the model takes to reach its final form, however long each is.
    fn runs_to_compile(&self) -> usize {
        0
    }
}

pub struct ModelWorkload {
    model: Box<dyn Model>,
    inputs: Vec<Tensor>,
    /// What backward differentiates with respect to.
    leaves: Vec<Tensor>,
}

impl ModelWorkload {
    pub fn new(model: Box<dyn Model>, mut inputs: Vec<Tensor>, channels_last: bool) -> Result<Self> {
        let mut leaves = model.parameters()?;
        if channels_last {
            leaves.iter_mut().chain(&mut inputs).try_for_each(store_channels_last)?;
        }
        leaves.retain(Tensor::requires_grad);
        if leaves.is_empty() {
            for input in inputs.iter().filter(|input| input.is_floating_point()) {
                leaves.push(input.f_set_requires_grad(true)?);
            }
        }
        let mut workload = Self { model, inputs, leaves };
        for _ in 0..workload.model.runs_to_compile() {
            workload.model.set_train(true)?;
            workload.train_step()?;
            workload.model.set_train(false)?;
            workload.infer()?;
        }
        Ok(workload)
    }

    fn forward(&self) -> Result<Vec<Tensor>> {
        let mut outputs = self.model.forward(&self.inputs)?;
        outputs.retain(Tensor::requires_grad);
        if outputs.is_empty() {
            return Err(Error::Invalid("no output of the module has a gradient, so backward cannot be timed".into()));
        }
        Ok(outputs)
    }

    /// The gradients are returned, not accumulated, so each run starts as after `zero_grad()`.
    fn backward(&self, outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(Tensor::f_run_backward(outputs, &self.leaves, false, false)?)
    }

    fn train_step(&self) -> Result<Vec<Tensor>> {
        let loss = |output: &Tensor| output.f_sub_scalar(1)?.f_sum(None);
        self.backward(&self.forward()?.iter().map(loss).collect::<Result<Vec<_>, TchError>>()?)
    }

    fn infer(&self) -> Result<Vec<Tensor>> {
        tch::no_grad(|| self.model.forward(&self.inputs))
    }
}

impl Workload for ModelWorkload {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.model.set_train(true)?;
        let outputs = watch.time(FORWARD, || self.forward())?;
        watch.time(BACKWARD, || self.backward(&outputs))?;
        drop(outputs);
        watch.time(TRAIN, || self.train_step())?;
        self.model.set_train(false)?;
        watch.time(INFERENCE, || self.infer()).map(drop)
    }
}

/// `to(memory_format=torch.channels_last)`, which tch lacks, in place. Only 4-D tensors have that layout.
fn store_channels_last(tensor: &mut Tensor) -> Result<()> {
    let shape = tensor.size();
    let [_, channels, height, width] = shape[..] else { return Ok(()) };
    let _no_grad = tch::no_grad_guard();
    let strides = [height * width * channels, 1, width * channels, channels];
    let mut stored = Tensor::f_empty_strided(shape, strides, (tensor.f_kind()?, tensor.device()))?;
    stored.f_copy_(tensor)?;
    Ok(tensor.f_set_data(&stored)?)
}
