//! Waiting for a GPU, and naming the kernel when it has faulted.
//!
//! A launch returns before its kernel runs, so a fault shows in some later call, ours or libtorch's. From then on
//! every call in that context fails, until the process ends.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use cudarc::driver::sys::CUresult::{self, *};
use tch::Device;

use super::{Target, driver::open_devices};
use crate::{Error, Result};

/// The errors by which a kernel ends its context. Others leave it usable, such as a wait during another thread's
/// capture of a graph.
const STICKY: [CUresult; 9] = [
    CUDA_ERROR_ILLEGAL_ADDRESS,
    CUDA_ERROR_LAUNCH_TIMEOUT,
    CUDA_ERROR_ASSERT,
    CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUDA_ERROR_MISALIGNED_ADDRESS,
    CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUDA_ERROR_INVALID_PC,
    CUDA_ERROR_LAUNCH_FAILED,
];

#[derive(Default)]
struct History {
    /// The entry points launched since the device was last seen to finish its work.
    unfinished: Vec<Arc<str>>,
    fault: Option<String>,
}

static HISTORIES: Mutex<BTreeMap<usize, History>> = Mutex::new(BTreeMap::new());
static LAUNCHES_BEGUN: AtomicU64 = AtomicU64::new(0);
static LAUNCHES_RETURNED: AtomicU64 = AtomicU64::new(0);

fn histories() -> MutexGuard<'static, BTreeMap<usize, History>> {
    HISTORIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Notes a launch before making it, since the call may not return until the kernel has run. `entry` is absent for a
/// graph, whose kernels were noted when they were captured.
pub(super) fn noting_launch(
    target: Target,
    entry: Option<&Arc<str>>,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let newly_noted = target.gpu_index().zip(entry).filter(|&(index, entry)| {
        let mut histories = histories();
        let unfinished = &mut histories.entry(index).or_default().unfinished;
        let is_new = !unfinished.contains(entry);
        unfinished.extend(is_new.then(|| entry.clone()));
        is_new
    });
    LAUNCHES_BEGUN.fetch_add(1, Ordering::Relaxed);
    let outcome = launch();
    LAUNCHES_RETURNED.fetch_add(1, Ordering::Relaxed);
    if let (Err(_), Some((index, refused))) = (&outcome, newly_noted) {
        histories().entry(index).or_default().unfinished.retain(|entry| entry != refused);
    }
    outcome
}

/// This crate's calls that launch a kernel or a graph.
#[derive(Debug, Clone, Copy)]
pub struct Launches {
    pub begun: u64,
    pub returned: u64,
}

/// It makes no driver call.
pub fn launches() -> Launches {
    Launches { returned: LAUNCHES_RETURNED.load(Ordering::Relaxed), begun: LAUNCHES_BEGUN.load(Ordering::Relaxed) }
}

/// `kernel NAME`, or `one of the kernels A, B`: those that may still be running. It makes no driver call.
pub fn unfinished_kernels(index: usize) -> String {
    match histories().get(&index).map_or(&[][..], |history| &history.unfinished) {
        [] => "one of libtorch's kernels".into(),
        [only] => format!("kernel {only}"),
        several => format!("one of the kernels {}", several.join(", ")),
    }
}

/// Waits for all of a GPU's work. A fault is [`Error::Failed`]. The CPU has nothing to wait for.
pub fn synchronize(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    let context = Target::Gpu(index).context()?;
    let Err(first) = context.synchronize() else {
        histories().entry(index).or_default().unfinished.clear();
        return Ok(());
    };
    // cudarc reports an error from a destructor once, at the next call, where it would hide a fault.
    let lasting = context.synchronize().err().filter(|again| STICKY.contains(&again.0));
    let Some(lasting) = lasting else {
        return Err(match Error::from(first) {
            Error::Failed(cause) => Error::NotJudged(format!("cannot wait for GPU {index}: {cause}")),
            other => other,
        });
    };
    let found = format!("{} faulted on GPU {index} ({:?})", unfinished_kernels(index), lasting.0);
    Err(Error::Failed(histories().entry(index).or_default().fault.get_or_insert(found).clone()))
}

/// The fault that has made this device unusable, if one has been seen. It makes no driver call.
pub fn known_fault(device: Device) -> Option<String> {
    let Device::Cuda(index) = device else { return None };
    histories().get(&index)?.fault.clone()
}

/// The device's fault in place of `error`, if there is one: the error is then only its consequence.
pub fn blame_fault(device: Device, error: Error) -> Error {
    if matches!(error, Error::Interrupted) || synchronize(device).is_ok() {
        return error;
    }
    known_fault(device).map_or(error, Error::Failed)
}

/// [`blame_fault`] for each device in use whose fault has not been seen yet.
pub fn blame_unseen_fault(error: Error) -> Error {
    let unseen = open_devices().into_iter().filter(|&device| known_fault(device).is_none());
    unseen.fold(error, |error, device| blame_fault(device, error))
}
