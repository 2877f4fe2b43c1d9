//! Stand-ins for the CUDA runtime, the driver and NVML, in one library.
//!
//! The runtime and the driver share most signatures and error codes, so one body often has a name in each.

#[macro_use]
mod export;
#[macro_use]
mod lacking;

mod attributes;
mod blas;
mod caller;
mod capture;
mod context;
mod copies;
mod declared;
mod entries;
mod entry_points;
mod events;
mod functions;
mod graphs;
mod heap;
mod hooks;
mod image;
mod journal;
mod launches;
mod leaks;
mod linking;
mod machine_code;
mod mapping;
mod memory;
mod modules;
mod nvml;
mod order;
mod pointers;
mod pools;
mod profiling;
mod python;
mod queue;
mod registration;
mod return_value;
mod signals;
mod span;
mod status;
mod streams;
mod tensor_maps;
#[cfg(test)]
mod tests;
mod unread;
mod virtual_memory;
mod work;

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The release of CUDA whose interface this is.
const CUDA_VERSION: i32 = 13000;

/// A stream, event, graph, module or function. None is ever used twice, so a stale one is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
struct Handle(usize);

impl Handle {
    const NULL: Self = Self(0);

    /// It is aligned like a pointer, since libtorch looks at the low bits, and lies above every real address.
    fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 57);
        Self(NEXT.fetch_add(64, Relaxed))
    }
}

/// A panic is reported where it happens, so later calls need not fail for it again.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
