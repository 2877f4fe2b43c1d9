//! Clocks and ceilings.

mod commands;
mod device;
mod passes;
mod rules;

use lltm::unstable::gpu::Target;

use crate::support;

/// The emulator, unless this process belongs to a GPU.
fn emulator(time_limit: f64) -> Option<Target> {
    if support::has_gpu() {
        support::skip("is about the emulator, which cannot share a process with a GPU");
        return None;
    }
    Some(Target::Emulator { checked: false, time_limit, card: Target::DEFAULT_CARD })
}
