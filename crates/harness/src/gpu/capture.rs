//! Captures what libtorch and the launcher queue, as a CUDA graph.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaGraph, CudaStream, result,
    sys::{CUgraphInstantiate_flags, CUstream, CUstreamCaptureMode},
};

use super::{Target, driver::EMULATED_STREAM};
use crate::{Error, Result, torch::TorchStream};

/// A stream that can be captured, which the null stream cannot.
pub struct SideStream {
    stream: Arc<CudaStream>,
    /// Absent on the emulator.
    in_libtorch: Option<TorchStream>,
}

impl SideStream {
    pub fn new(target: Target, context: &Arc<CudaContext>) -> Result<Self> {
        let Target::Gpu(index) = target else { return Ok(Self { stream: context.new_stream()?, in_libtorch: None }) };
        let pooled = TorchStream::pooled(index)?;
        let previous = pooled.make_current()?;
        let stream = target.stream(context);
        previous.make_current()?;
        Ok(Self { stream: stream?, in_libtorch: Some(pooled) })
    }

    /// Sends this thread's work here until the diversion ends. With `capture`, it is recorded and does not run.
    pub fn divert(&self, capture: bool) -> Result<Diversion> {
        let previous = match self.in_libtorch {
            Some(stream) => Previous::Libtorch(stream.make_current()?),
            None => Previous::Emulated(EMULATED_STREAM.replace(self.stream.cu_stream())),
        };
        let mut diversion = Diversion { stream: self.stream.clone(), previous, capturing: false };
        if capture {
            // The stricter modes forbid the cudaMalloc that libtorch's allocator may need.
            self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            diversion.capturing = true;
        }
        Ok(diversion)
    }
}

enum Previous {
    Libtorch(TorchStream),
    Emulated(CUstream),
}

pub struct Diversion {
    stream: Arc<CudaStream>,
    previous: Previous,
    capturing: bool,
}

impl Diversion {
    /// The captured graph, ready to launch. Work that was not captured is waited for.
    pub fn end(mut self) -> Result<Option<Graph>> {
        let mut graph = None;
        if std::mem::take(&mut self.capturing) {
            let captured = self.stream.end_capture(CUgraphInstantiate_flags(0)).ok().flatten();
            let refusal = || Error::Invalid("this work cannot be captured as a CUDA graph; try another --clock".into());
            // Otherwise the launch would do the upload, and be timed with it.
            graph.insert(captured.ok_or_else(refusal)?).upload()?;
        }
        self.stream.synchronize()?;
        Ok(graph.map(Graph))
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        // Something has already failed if either of these does, and that is the error to report.
        if self.capturing {
            let _ = self.stream.end_capture(CUgraphInstantiate_flags(0));
        }
        match self.previous {
            Previous::Libtorch(stream) => drop(stream.make_current()),
            Previous::Emulated(stream) => EMULATED_STREAM.set(stream),
        }
    }
}

pub struct Graph(CudaGraph);

impl Graph {
    /// Queues the captured work.
    ///
    /// # Safety
    /// All memory that the work uses stays mapped, and is used by nothing else, until the work has finished. libtorch
    /// takes captured work to have run, and will hand its temporaries out again. So launch once, and wait for the end
    /// before libtorch does anything else.
    pub unsafe fn launch(&self, stream: &CudaStream) -> Result<()> {
        stream.context().bind_to_thread()?;
        // SAFETY: both handles are alive, and the caller vouches for the memory.
        Ok(unsafe { result::graph::launch(self.0.cu_graph_exec(), stream.cu_stream()) }?)
    }
}
