//! A model from `torch.export`, which only Python can run.

use tch::{Device, Tensor};

use super::{Entry, Setup, exchange::Place, orders::Order, run_queue::RunQueue, session::Session};
use crate::{
    Result,
    gpu::Target,
    op::NamedTensors,
    timing::{Stopwatch, Workload},
};

pub struct Exported {
    session: Session,
    /// The names of a run's readings.
    phases: [&'static str; 4],
    queue: RunQueue,
}

impl Exported {
    /// `phases` name forward, backward, a training step and inference.
    pub fn load(path: &str, device: Device, setup: Setup, phases: [&'static str; 4]) -> Result<Self> {
        let target = if let Device::Cuda(index) = device { Some(Target::Gpu(index)) } else { None };
        let session = Session::start(
            &Setup { target, is_exported: true, ..setup },
            Some((&Entry { path: path.into(), name: None }, None)),
            None,
        )?;
        Ok(Self { session, phases, queue: RunQueue::default() })
    }

    /// The tensors that it was exported with, by the names of its arguments.
    pub fn examples(&self) -> Result<NamedTensors> {
        self.session.exchange.clear()?;
        let places: Vec<Place> = self.session.ask(&Order::Examples {}, 0.0)?;
        self.session.exchange.receive_all(&places)
    }

    /// Sets the inputs of later runs, which take the place of its first examples.
    pub fn feed(&self, inputs: Vec<Tensor>, channels_last: bool) -> Result<()> {
        self.session.exchange.clear()?;
        let named = inputs.into_iter().enumerate().map(|(place, input)| (place.to_string(), input)).collect();
        let inputs = self.session.exchange.send(&named, None)?;
        let gpu = self.session.setup.target.and_then(Target::gpu_index);
        Ok(self.session.ask(&Order::Feed { inputs: &inputs, gpu, channels_last }, 0.0)?)
    }
}

impl Workload for Exported {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.queue.take(&self.phases, watch, |runs| Ok(self.session.ask(&Order::Steps { runs }, 0.0)?))
    }

    fn announce(&mut self, runs: usize) {
        self.queue.announce(runs);
    }

    fn process(&self) -> Option<u32> {
        Some(self.session.id)
    }
}
