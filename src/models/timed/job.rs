//! One model at one batch size.

use tch::{Device, Kind, Tensor};

use super::{
    Plan,
    child::Measured,
    subject::{Loaded, Subject},
};
use crate::{
    Result, bench, memory,
    models::{ModelWorkload, examples},
    report::{Record, text::printable},
    timing::{self, Progress, Sampling, WallClock, Workload},
};

pub struct Job {
    pub subject: Subject,
    /// The first input's, batch first. Until example inputs are read, it has only the batch size that was asked for.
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
            Subject::Script(_) | Subject::Exported(_) => 4.0 * self.input_elements(),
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

    pub fn measure(&self, plan: &Plan, device: Device, progress: &mut dyn FnMut(Progress)) -> Result<Measured> {
        tch::manual_seed(plan.seed as i64);
        let loaded = self.subject.load(plan, device)?;
        let inputs = match (plan.has_examples(&self.subject), self.shape.first()) {
            (true, Some(&batch)) => examples::with_batch(self.subject.examples(plan, loaded.exported())?, batch)?,
            (true, None) => self.subject.examples(plan, loaded.exported())?,
            (false, _) => vec![Tensor::f_randn(&self.shape, (Kind::Float, Device::Cpu))?],
        };
        let mut workload: Box<dyn Workload> = match loaded {
            Loaded::Here(model) => {
                let inputs = inputs.into_iter().map(|input| input.f_to_device(device)).collect::<Result<_, _>>()?;
                Box::new(ModelWorkload::new(model, inputs, plan.channels_last)?)
            }
            Loaded::InPython(model) => model.feed(inputs, plan.channels_last).map(|()| model)?,
        };
        let is_all_here = device == Device::Cpu && workload.process().is_none();
        let workloads = &mut [&mut *workload as &mut dyn Workload];
        let sampling = Sampling::new(plan.runs);
        let (mut measured, core_wait) =
            timing::measure_with_core_wait(workloads, &mut WallClock::new(device), &sampling, progress)?;
        Ok(Measured {
            phases: measured.remove(0),
            core_wait,
            peak_memory_bytes: memory::peak_resident().filter(|_| is_all_here),
        })
    }

    /// Everything but the outcome.
    pub fn record(&self, plan: &Plan, device: Device) -> Record {
        Record {
            workload: "model".into(),
            name: self.subject.name().into(),
            shape: self.shape.iter().map(i64::to_string).collect::<Vec<_>>().join("x"),
            dtype: "f32".into(),
            mode: if plan.channels_last { "channels-last" } else { "autograd" }.into(),
            ..bench::describe_device(device)
        }
    }
}
