//! A model to time: one of ours, or a file of the user's.

use std::path::Path;

use tch::{Device, Tensor};

use super::{Plan, child::TIME_LIMIT};
use crate::{
    Error, Result,
    models::{Architecture, BACKWARD, FORWARD, INFERENCE, Model, Script, TRAIN, examples},
    torch,
    worker::python::{Exported, Setup},
};

#[derive(Clone)]
pub enum Subject {
    BuiltIn(&'static Architecture),
    /// The path of a TorchScript file.
    Script(String),
    /// The path of a file from `torch.export`.
    Exported(String),
}

impl Subject {
    pub fn of_file(path: &str) -> Self {
        if path.to_lowercase().ends_with(".pt2") { Self::Exported(path.into()) } else { Self::Script(path.into()) }
    }

    pub fn file(&self) -> Option<&Path> {
        (!matches!(self, Self::BuiltIn(_))).then(|| Path::new(self.name()))
    }

    /// The name in records.
    pub fn name(&self) -> &str {
        match self {
            Self::BuiltIn(architecture) => architecture.name,
            Self::Script(path) | Self::Exported(path) => path,
        }
    }

    /// The name in printed results and in the CSV.
    pub fn label(&self) -> &str {
        match self {
            Self::BuiltIn(architecture) => architecture.label,
            Self::Script(path) | Self::Exported(path) => path,
        }
    }

    pub fn load(&self, plan: &Plan, device: Device) -> Result<Loaded> {
        Ok(match self {
            Self::BuiltIn(architecture) => {
                let mut network = architecture.build(device)?;
                plan.weights.as_deref().map(|path| network.load(path)).transpose()?;
                Loaded::Here(Box::new(network))
            }
            Self::Script(path) => Loaded::Here(Box::new(Script::load(Path::new(path), device)?)),
            Self::Exported(path) => {
                let setup = Setup { time_limit: TIME_LIMIT, seed: plan.seed, ..Setup::default() };
                Loaded::InPython(Box::new(Exported::load(path, device, setup, [FORWARD, BACKWARD, TRAIN, INFERENCE])?))
            }
        })
    }

    /// From `--inputs`, or else an exported model's own.
    pub fn examples(&self, plan: &Plan, exported: Option<&Exported>) -> Result<Vec<Tensor>> {
        let own = exported.map(Exported::examples).transpose()?.unwrap_or_default();
        let Some(path) = &plan.inputs else {
            return Ok(own.iter().map(|(_, tensor)| tensor.shallow_clone()).collect());
        };
        examples::read(path, || match self {
            Self::BuiltIn(_) => Ok(vec!["input".into()]),
            Self::Script(path) => torch::forward_arguments(Path::new(path)),
            Self::Exported(_) => Ok(own.iter().map(|(name, _)| name.into()).collect()),
        })
    }

    /// Of its first example input.
    pub fn example_shape(&self, plan: &Plan, device: Device) -> Result<Vec<i64>> {
        let loaded = matches!(self, Self::Exported(_)).then(|| self.load(plan, device)).transpose()?;
        let examples = self.examples(plan, loaded.as_ref().and_then(Loaded::exported))?;
        if matches!(self, Self::BuiltIn(_)) && !matches!(&examples[..], [only] if only.is_floating_point()) {
            return Err(Error::Invalid(format!("--inputs: {} takes one tensor of floating-point images", self.name())));
        }
        examples::shape(&examples)
    }
}

pub enum Loaded {
    Here(Box<dyn Model>),
    InPython(Box<Exported>),
}

impl Loaded {
    pub fn exported(&self) -> Option<&Exported> {
        if let Self::InPython(exported) = self { Some(exported) } else { None }
    }
}
