//! The time of a library's work, of which only the arithmetic and the bytes are known.

use lltm_protocol::{
    Card, Estimate, KernelProfile, Limiter,
    control::{LibraryWork, Precision},
};

use crate::{hardware::Hardware, instruction::Factors};

impl Hardware {
    /// The whole card's floating-point operations a second in a matrix product, and the pipe that does them.
    pub fn peak(&self, card: Card, precision: Precision) -> (f64, Limiter) {
        let is_ampere = card.architecture >= 80;
        let (multiply_adds, pipe) = match precision {
            Precision::F16 => (self.product_rate(Factors::Half), Limiter::TensorPipe),
            Precision::Bf16 if is_ampere => (self.product_rate(Factors::Half), Limiter::TensorPipe),
            Precision::Tf32 if is_ampere => (self.product_rate(Factors::Tf32), Limiter::TensorPipe),
            Precision::F32 | Precision::Bf16 | Precision::Tf32 => (self.multiprocessor.float_lanes, Limiter::FloatPipe),
            Precision::F64 => (self.product_rate(Factors::Double), Limiter::DoublePipe),
        };
        (2.0 * multiply_adds * f64::from(card.multiprocessors) * self.clock, pipe)
    }
}

/// One launch, at the card's peak. None for a card that has no parameters.
pub fn library(card: Card, work: &LibraryWork) -> Option<KernelProfile> {
    let hardware = Hardware::of(card)?;
    let (peak, pipe) = hardware.peak(card, work.precision);
    let (bandwidth, memory) = if work.bytes <= hardware.l2_bytes as f64 {
        (hardware.l2_bytes_per_cycle * hardware.clock, Limiter::L2)
    } else {
        (hardware.attainable_bandwidth(), Limiter::Dram)
    };
    let computing = work.flops / peak;
    let moving = work.bytes / bandwidth;
    let limiter = match computing.max(moving) {
        running if running < hardware.launch_seconds => Limiter::Launch,
        _ if computing > moving => pipe,
        _ => memory,
    };
    let estimated_seconds = hardware.launch_seconds + computing.max(moving);
    let estimate = Estimate {
        estimated_seconds,
        limiter,
        seconds_by_limiter: [(limiter, estimated_seconds)].into(),
        is_roofline: true,
        flops: work.flops,
        bytes: work.bytes,
    };
    Some(KernelProfile { estimate: Some(estimate), ..KernelProfile::new(&work.name) })
}
