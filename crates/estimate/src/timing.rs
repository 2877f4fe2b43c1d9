//! What each machine instruction takes of its pipe, on one card.

use crate::{
    hardware::{Hardware, L1_LATENCY, SCHEDULERS, SPECIAL_LATENCY},
    instruction::{Control, Factors, Instruction, Kind, Pipe},
};

const INTEGER_LANES: f64 = 64.0;
const SPECIAL_LANES: f64 = 16.0;

#[derive(Clone, Copy)]
pub struct Timing {
    pub kind: Kind,
    pub control: Control,
    pub pipe: Pipe,
    /// Cycles until the pipe takes another of this scheduler's.
    pub interval: f64,
    /// Cycles until a result that is awaited on a scoreboard is there, unless memory decides that.
    pub latency: f64,
    pub takes_events: bool,
}

impl Hardware {
    /// Multiply-adds in a cycle of one multiprocessor.
    pub(crate) fn product_rate(&self, factors: Factors) -> f64 {
        match factors {
            Factors::Half => self.tensor_rate,
            Factors::HalfIntoHalf => self.tensor_rate_in_half,
            Factors::Tf32 => self.tensor_rate / 2.0,
            Factors::Byte => self.tensor_rate_in_half * 2.0,
            // Only the cards with a full set of f64 lanes have tensor cores for it.
            Factors::Double if self.multiprocessor.double_lanes < 32.0 => self.multiprocessor.double_lanes,
            Factors::Double => self.multiprocessor.double_lanes * 2.0,
        }
    }
}

impl Timing {
    pub fn new(instruction: &Instruction, hardware: &Hardware) -> Self {
        let multiprocessor = &hardware.multiprocessor;
        let on = |pipe, lanes: f64| (pipe, 32.0 * SCHEDULERS as f64 / lanes);
        let (pipe, interval) = match instruction.kind {
            Kind::Compute(pipe, _) => match pipe {
                Pipe::Multiply if multiprocessor.float_lanes > INTEGER_LANES => on(pipe, INTEGER_LANES),
                Pipe::Float | Pipe::Multiply => on(Pipe::Float, multiprocessor.float_lanes),
                Pipe::Integer | Pipe::Uniform => on(pipe, INTEGER_LANES),
                Pipe::Double => on(pipe, multiprocessor.double_lanes),
                Pipe::Half => on(pipe, multiprocessor.half_lanes),
                Pipe::Special => on(pipe, SPECIAL_LANES),
                Pipe::Tensor | Pipe::Memory | Pipe::Control => (pipe, 0.0),
            },
            Kind::Product { multiply_adds, factors, .. } => {
                (Pipe::Tensor, f64::from(multiply_adds) * SCHEDULERS as f64 / hardware.product_rate(factors))
            }
            Kind::Access { .. } | Kind::Local { .. } | Kind::Shuffle | Kind::Copy => (Pipe::Memory, 0.0),
            _ => (Pipe::Control, 0.0),
        };
        let latency = if instruction.kind == Kind::Constant { L1_LATENCY } else { SPECIAL_LATENCY.max(interval) };
        let Instruction { kind, control, .. } = *instruction;
        Self { kind, control, pipe, interval, latency, takes_events: instruction.takes_events() }
    }
}
