//! Keeps a stream from starting while work is queued behind it, so that the work then runs with no gaps.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::Duration,
};

use cudarc::driver::{CudaStream, result};

use crate::Result;

/// Dropping it lets the stream go.
pub struct Hold {
    release: Sender<()>,
}

struct Gate {
    released: Receiver<()>,
    limit: Duration,
}

impl Hold {
    /// The stream goes on by itself after `limit`. Without that, a full launch queue, or work that waits for the
    /// device, would wait for the hold for ever.
    pub fn new(stream: &CudaStream, limit: Duration) -> Result<Self> {
        /// # Safety
        /// `gate` is a leaked `Box<Gate>`, and is not used again.
        unsafe extern "C" fn wait(gate: *mut c_void) {
            // SAFETY: it is the box that `new` gave up, and the driver calls this at most once.
            let gate = unsafe { Box::from_raw(gate.cast::<Gate>()) };
            let _: Result<(), RecvTimeoutError> = gate.released.recv_timeout(gate.limit);
        }
        stream.context().bind_to_thread()?;
        let (release, released) = mpsc::channel();
        let gate = Box::into_raw(Box::new(Gate { released, limit }));
        // SAFETY: the stream is valid, and `wait` makes no CUDA call. If it is never called, the gate only leaks.
        unsafe { result::stream::launch_host_function(stream.cu_stream(), wait, gate.cast()) }?;
        Ok(Self { release })
    }

    /// Whether the stream was still held. The gate is gone once its time is up.
    pub fn release(self) -> bool {
        self.release.send(()).is_ok()
    }
}
