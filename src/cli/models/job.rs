//! One model at one batch size.

use std::path::Path;

use tch::{Device, Kind, Tensor};

use super::Args;
use crate::{
    Result, bench, memory,
    models::{Architecture, Model, ModelWorkload, Script},
    report::{Phase, Record, text::printable},
    timing::{self, Progress, Sampling, WallClock},
};

#[derive(Clone)]
pub enum Subject {
    BuiltIn(&'static Architecture),
    /// The path of a TorchScript file.
    Script(String),
}

impl Subject {
    /// The name in records.
    pub fn name(&self) -> &str {
        match self {
            Self::BuiltIn(architecture) => architecture.name,
            Self::Script(path) => path,
        }
    }

    /// The name in printed results and in the CSV.
    pub fn label(&self) -> &str {
        match self {
            Self::BuiltIn(architecture) => architecture.label,
            Self::Script(path) => path,
        }
    }

    pub fn load(&self, weights: Option<&Path>, device: Device) -> Result<Box<dyn Model>> {
        Ok(match self {
            Self::BuiltIn(architecture) => {
                let mut network = architecture.build(device)?;
                weights.map(|path| network.load(path)).transpose()?;
                Box::new(network)
            }
            Self::Script(path) => Box::new(Script::load(Path::new(path), device)?),
        })
    }
}

pub struct Job {
    pub subject: Subject,
    /// The input's, batch first.
    pub shape: Vec<i64>,
}

impl Job {
    pub fn batch(&self) -> i64 {
        self.shape[0]
    }

    pub fn title(&self) -> String {
        format!("{} (batch {})", printable(self.subject.label()), self.batch())
    }

    /// The least that a training step holds. Of a user's module, only the input is known.
    pub fn activation_bytes(&self) -> f64 {
        match self.subject {
            Subject::BuiltIn(architecture) => self.input_elements() / 3.0 * architecture.kept_bytes_per_pixel,
            Subject::Script(_) => 4.0 * self.input_elements(),
        }
    }

    fn input_elements(&self) -> f64 {
        self.shape.iter().map(|&size| size as f64).product()
    }

    /// Refuses what is certain to fail. A GPU reports its own lack of memory.
    pub fn check(&self, device: Device) -> Result<()> {
        if let Subject::BuiltIn(architecture) = self.subject {
            architecture.check_input(&self.shape, true)?;
        }
        let host_bytes = if device.is_cuda() { 4.0 * self.input_elements() } else { self.activation_bytes() };
        memory::require(&format!("training on an input of {:?}", self.shape), host_bytes, memory::available())
    }

    pub fn measure(&self, args: &Args, device: Device, progress: &mut dyn FnMut(Progress)) -> Result<Vec<Phase>> {
        tch::manual_seed(args.machine.seed as i64);
        let model = self.subject.load(args.weights.as_deref(), device)?;
        let input = Tensor::f_randn(&self.shape, (Kind::Float, Device::Cpu))?.f_to_device(device)?;
        let mut workload = ModelWorkload::new(model, input, args.channels_last)?;
        let sampling = Sampling::new(args.run_count());
        Ok(timing::measure(&mut [&mut workload], &mut WallClock::new(device), &sampling, progress)?.remove(0))
    }

    /// Everything but the outcome.
    pub fn record(&self, args: &Args, device: Device) -> Record {
        Record {
            workload: "model".into(),
            name: self.subject.name().into(),
            shape: self.shape.iter().map(i64::to_string).collect::<Vec<_>>().join("x"),
            dtype: "f32".into(),
            mode: if args.channels_last { "channels-last" } else { "autograd" }.into(),
            ..bench::describe_device(device)
        }
    }
}
