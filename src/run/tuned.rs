//! Puts the winners that `tune` stored in place of the defaults.

use tch::Device;

use super::Choice;
use crate::{
    Result,
    cell::{
        Cell, Dtype, Shape,
        op::{Kernels, Tunable},
    },
    gpu::Target,
    report::{ClockKind, text::printable},
};

/// The cell with the winner for this shape, if it has one. Settings given by hand come first.
pub fn with_winner(cell: &Cell, choice: &Choice, shape: Shape, dtype: Dtype, clock: ClockKind) -> Cell {
    if !choice.settings.is_empty() {
        return cell.clone();
    }
    let name = printable(&cell.identity().name);
    match tuned(cell, choice, shape, dtype, clock) {
        Ok(None) => {}
        Ok(Some(tuned)) => {
            let settings = printable(&tuned.identity().settings.to_string());
            choice
                .observer
                .note(&format!("{name} at {shape} uses tuned settings {settings} (--no-tuned turns this off)"));
            return tuned;
        }
        Err(cause) => {
            let effect = format!("{name} at {shape} uses the defaults, not its tuned settings");
            choice.observer.warn(&printable(&format!("{effect}: {cause}; run `lltm-bench tune` again")));
        }
    }
    cell.clone()
}

fn tuned(cell: &Cell, choice: &Choice, shape: Shape, dtype: Dtype, clock: ClockKind) -> Result<Option<Cell>> {
    let identity = cell.identity();
    let kernels = match cell.device() {
        Device::Cpu if identity.instruction_set.is_some() => Kernels::Cpu,
        Device::Cuda(index) if identity.kernel_hash.is_some() => Kernels::Cuda {
            target: Target::Gpu(index),
            source: Box::new(choice.source()?),
            clock: Some(clock),
            estimated: None,
        },
        _ => return Ok(None),
    };
    Tunable { kernels, shape, dtype }.tuned()
}
