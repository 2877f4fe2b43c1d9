//! Finds races between operations: launches, copies, libtorch's own work, and the host.
//!
//! Each stream is a timeline of numbered operations, and each operation has a vector clock from its submission. An
//! operation is ordered after those that its clock holds, and after those that the host has waited for. What one host
//! thread has waited for counts for all of them, since their own synchronisation cannot be seen.

mod clock;
mod history;
mod pages;
mod report;

pub use clock::{Clock, Stamp, Timeline};
pub use history::{Signals, forget, host_touched, record};
pub use pages::open_stray;

/// The host has waited for everything that the clock holds.
pub fn learn(clock: &Clock) {
    if clock.mark_known() {
        history::release_pages();
    }
}
