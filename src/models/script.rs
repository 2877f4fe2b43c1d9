//! The user's own TorchScript module.

use std::path::Path;

use tch::{CModule, Device, IValue, TchError, Tensor};

use super::Model;
use crate::{Error, Result, op::kind_name};

pub struct Script(CModule);

impl Script {
    pub fn load(path: &Path, device: Device) -> Result<Self> {
        CModule::load_on_device(path, device).map(Self).map_err(|cause| {
            let remedy = "save one with torch.jit.save, not torch.save; a file from torch.export.save ends in .pt2";
            Error::file(path, format!("cannot load it as a TorchScript module; {remedy} ({})", gist(cause)))
        })
    }
}

impl Model for Script {
    fn set_train(&mut self, train: bool) -> Result<()> {
        Ok(if train { self.0.f_set_train() } else { self.0.f_set_eval() }?)
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let arguments: Vec<IValue> = inputs.iter().map(|input| IValue::Tensor(input.shallow_clone())).collect();
        let output = self.0.forward_is(&arguments).map_err(|cause| {
            let given =
                inputs.iter().map(|input| format!("an {} input of {:?}", kind_name(input.kind()), input.size()));
            let given = given.collect::<Vec<_>>().join(" and ");
            Error::Invalid(format!("the module failed on {given} (see --input-shape and --inputs): {}", gist(cause)))
        })?;
        Ok(tensors_in(output))
    }

    fn parameters(&self) -> Result<Vec<Tensor>> {
        Ok(self.0.named_parameters()?.into_iter().map(|(_, tensor)| tensor).collect())
    }

    /// The JIT profiles a graph on its first run and compiles it on the second, then again for the other mode.
    fn runs_to_compile(&self) -> usize {
        3
    }
}

fn tensors_in(value: IValue) -> Vec<Tensor> {
    match value {
        IValue::Tensor(tensor) => vec![tensor],
        IValue::TensorList(tensors) => tensors,
        IValue::Tuple(values) | IValue::GenericList(values) => values.into_iter().flat_map(tensors_in).collect(),
        IValue::GenericDict(pairs) => pairs.into_iter().flat_map(|(_, value)| tensors_in(value)).collect(),
        _ => Vec::new(),
    }
}

/// The interpreter puts two tracebacks before the cause.
fn gist(error: TchError) -> String {
    let text = Error::from(error).to_string();
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let line = if text.contains("Traceback of TorchScript") { lines.next_back() } else { lines.next() };
    line.unwrap_or_default().to_owned()
}
