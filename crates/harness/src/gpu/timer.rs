//! Device time: two events around work that was queued whole before it began.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use cudarc::driver::{
    CudaEvent, CudaStream, result,
    sys::{CUdevice_attribute, CUevent_flags},
};
use tch::{Kind, Tensor};

use super::{
    Target,
    capture::{Diversion, SideStream},
    fault::{noting_launch, synchronize},
    hold::Hold,
};
use crate::{Error, Result};

/// Far longer than it takes to fill the launch queue.
const GPU_HOLD: Duration = Duration::from_secs(1);
/// A graph is one launch. One too large for the queue keeps the device busy anyway, so its hold may run out.
const GRAPH_HOLD: Duration = Duration::from_millis(20);
/// One cache's worth of writes need not evict every line.
const FLUSHED_CACHES: i64 = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Method {
    Warm,
    Flushed,
    Graph,
}

pub struct Timer {
    /// Before the events and the buffer, so that a held stream is let go before they are dropped.
    running: Option<Running>,
    target: Target,
    /// libtorch's current one.
    stream: Arc<CudaStream>,
    events: [CudaEvent; 2],
    hold_limit: Duration,
    flush_buffer: Option<Tensor>,
    side: Option<SideStream>,
}

enum Running {
    Queued(Option<Hold>),
    Diverted(Diversion),
}

impl Timer {
    pub fn new(target: Target, method: Method) -> Result<Self> {
        let context = target.context()?;
        let event = || context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        let flush_buffer = || -> Result<Tensor> {
            let cache_bytes = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?;
            Ok(Tensor::f_empty([FLUSHED_CACHES * i64::from(cache_bytes)], (Kind::Uint8, target.device()))?)
        };
        Ok(Self {
            running: None,
            target,
            stream: target.stream(&context)?,
            events: [event()?, event()?],
            hold_limit: match target {
                Target::Gpu(_) => GPU_HOLD,
                // Its kernels run while they are being queued.
                Target::Emulator { time_limit, .. } => Duration::try_from_secs_f64(time_limit).unwrap_or(Duration::MAX),
            },
            flush_buffer: (method == Method::Flushed).then(flush_buffer).transpose()?,
            side: (method == Method::Graph).then(|| SideStream::new(target, &context)).transpose()?,
        })
    }

    /// A rehearsal runs on the same stream with no hold and no capture. First calls need one, since loading a module
    /// or making a cuBLAS handle may wait for the device.
    pub fn start(&mut self, rehearsal: bool) -> Result<()> {
        self.running = None;
        synchronize(self.target.device())?;
        self.stream.synchronize()?;
        if let Some(buffer) = &self.flush_buffer {
            // SAFETY: the buffer is that many bytes on this device, and nothing else uses it.
            unsafe { result::memset_d8_async(buffer.data_ptr() as _, 0, buffer.numel(), self.stream.cu_stream()) }?;
        }
        self.running = Some(match &self.side {
            Some(side) => Running::Diverted(side.divert(!rehearsal)?),
            None => {
                let hold = (!rehearsal).then(|| Hold::new(&self.stream, self.hold_limit)).transpose()?;
                self.events[0].record(&self.stream)?;
                Running::Queued(hold)
            }
        });
        Ok(())
    }

    /// Waits for the work, and gives its seconds; none if the stream was not held until all of it was queued.
    pub fn stop(&mut self) -> Result<Option<f64>> {
        let [start, end] = &self.events;
        let running = self.running.take().ok_or_else(|| Error::Invalid("the timer was not started".into()))?;
        let (was_held, _graph) = match running {
            Running::Queued(hold) => {
                end.record(&self.stream)?;
                (hold.is_some_and(Hold::release), None)
            }
            Running::Diverted(diversion) => {
                let Some(graph) = diversion.end()? else { return Ok(None) };
                let hold = Hold::new(&self.stream, GRAPH_HOLD)?;
                start.record(&self.stream)?;
                // SAFETY: this is the only launch, and `elapsed_ms` waits for it. libtorch's allocator keeps freed
                // temporaries mapped, and has given them to nothing but later work in this same graph.
                noting_launch(self.target, None, || unsafe { graph.launch(&self.stream) })?;
                end.record(&self.stream)?;
                drop(hold);
                (true, Some(graph))
            }
        };
        let milliseconds = start.elapsed_ms(end)?;
        Ok(was_held.then_some(f64::from(milliseconds) / 1e3))
    }
}
