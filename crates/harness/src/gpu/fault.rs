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

use tch::Device;

use super::{Target, driver::open_devices};
use crate::{Error, Result};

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
    // cudarc reports an error from a destructor once, at the next call. Only a fault is reported every time.
    let Err(lasting) = context.synchronize() else { return Err(first.into()) };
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
