//! A network built from our own layers, and its state dict.

use std::path::Path;

use tch::{Device, Kind, Tensor};

use super::{
    Model,
    builder::{Builder, Style},
    layer::Layer,
};
use crate::{
    Error, Result,
    report::text::abridged,
    tensors::{self, Tensors},
};

/// The wrong file gives hundreds of faults of each kind; a message names this many.
const FAULTS_NAMED: usize = 8;

pub struct Network {
    name: &'static str,
    layers: Layer,
    state: Tensors,
    train: bool,
}

impl Network {
    pub(super) fn build(
        name: &'static str,
        style: Style,
        device: Device,
        layers: impl FnOnce(&mut Builder) -> Result<Vec<Layer>>,
    ) -> Result<Self> {
        let mut builder = Builder::new(style, device);
        let layers = Layer::Sequence(layers(&mut builder)?);
        Ok(Self { name, layers, state: builder.state, train: false })
    }

    /// Parameters and buffers, under torchvision's names.
    pub fn state(&self) -> &Tensors {
        &self.state
    }

    /// The output in the current mode, which starts as eval.
    pub fn logits(&self, input: &Tensor) -> Result<Tensor> {
        self.layers.forward(input.shallow_clone(), self.train)
    }

    /// Replaces every tensor with the file's, or none if the file does not fit.
    pub fn load(&mut self, path: &Path) -> Result<()> {
        let given = tensors::read(path, |_| true)?;
        let faults = self.faults(&given);
        if !faults.is_empty() {
            return Err(Error::file(path, format!("not a state dict of {}: {}", self.name, faults.join("; "))));
        }
        let _no_grad = tch::no_grad_guard();
        for (name, ours) in &mut self.state {
            if let Some(theirs) = given.get(name) {
                ours.f_copy_(theirs)?;
            }
        }
        Ok(())
    }

    fn faults(&self, given: &Tensors) -> Vec<String> {
        let mut missing = Vec::new();
        let mut misshapen = Vec::new();
        let mut mistyped = Vec::new();
        for (name, ours) in &self.state {
            // Old checkpoints lack batch norm's counters. PyTorch accepts that, and no output depends on them.
            let counter = ours.kind() == Kind::Int64;
            match given.get(name) {
                None if counter => {}
                None => missing.push(format!("`{name}`")),
                Some(theirs) if theirs.size() != ours.size() => {
                    misshapen.push(format!("`{name}` is {:?}, expected {:?}", theirs.size(), ours.size()));
                }
                Some(theirs) if !counter && !theirs.is_floating_point() => {
                    mistyped.push(format!("`{name}` is {:?}", theirs.kind()));
                }
                Some(_) => {}
            }
        }
        let unknown = given.keys().filter(|name| !self.state.contains_key(*name));
        let surplus = unknown.map(|name| format!("`{}`", name.escape_debug())).collect();
        [("missing", missing), ("surplus", surplus), ("misshapen", misshapen), ("not floating-point", mistyped)]
            .into_iter()
            .filter(|(_, found)| !found.is_empty())
            .map(|(kind, found)| format!("{kind}: {}", abridged(&found, FAULTS_NAMED)))
            .collect()
    }
}

impl Model for Network {
    fn set_train(&mut self, train: bool) -> Result<()> {
        self.train = train;
        Ok(())
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        inputs.iter().map(|input| self.logits(input)).collect()
    }

    fn parameters(&self) -> Result<Vec<Tensor>> {
        Ok(self.state.values().filter(|tensor| tensor.requires_grad()).map(Tensor::shallow_clone).collect())
    }
}
