//! How long right kernels may need, so that slow work is not taken for a hang.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Target, is_emulated};

/// For one multiply-add, with a wide margin for wasteful kernels.
pub const SECONDS_PER_PRODUCT_ON_HARDWARE: f64 = 1e-8;
const SECONDS_PER_PRODUCT_ON_THE_EMULATOR: f64 = 3e-6;
/// A kernel that uses one lane of each warp pays for all 32 there. The virtual GPU also has a limit of its own.
const SECONDS_PER_PRODUCT_ON_THE_VIRTUAL_GPU: f64 = 1e-4;

static ANNOUNCED_PRODUCTS: AtomicU64 = AtomicU64::new(0);

/// Says how many multiply-adds the work that is about to be queued has.
pub fn announce_work(products: f64) {
    ANNOUNCED_PRODUCTS.store(products as u64, Ordering::Relaxed);
}

/// What [`announce_work`] was last told.
pub fn announced_work() -> f64 {
    ANNOUNCED_PRODUCTS.load(Ordering::Relaxed) as f64
}

impl Target {
    /// What each multiply-add adds to the time limit.
    pub fn seconds_per_product(self) -> f64 {
        match self {
            Self::Emulator { .. } => SECONDS_PER_PRODUCT_ON_THE_EMULATOR,
            Self::Gpu(_) if is_emulated(self.device()) => SECONDS_PER_PRODUCT_ON_THE_VIRTUAL_GPU,
            Self::Gpu(_) => SECONDS_PER_PRODUCT_ON_HARDWARE,
        }
    }
}
