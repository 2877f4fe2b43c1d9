//! Puts the winners that `tune` stored in place of the defaults.

use tch::Device;

use super::{cells::CellArgs, output};
use crate::{
    Result,
    cell::{Cell, Dtype, Shape},
    gpu::Target,
    report::{ClockKind, text::printable},
    tune::{Subject, winners},
};

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct TunedArgs {
    /// Use the default settings, even where `tune` has stored better ones
    #[arg(long)]
    no_tuned: bool,
}

impl TunedArgs {
    /// The cells, each with the winner for this shape if it has one. Settings given by hand come first.
    pub fn apply(self, cells: &[Cell], args: &CellArgs, shape: Shape, dtype: Dtype, clock: ClockKind) -> Vec<Cell> {
        if self.no_tuned || args.config.is_some() || args.plan.is_some() {
            return cells.to_vec();
        }
        let choose = |cell: &Cell| {
            let name = &cell.identity().name;
            let (note, cell) = match tuned(cell, args, shape, dtype, clock) {
                Ok(None) => return cell.clone(),
                Ok(Some(tuned)) => {
                    let settings = &tuned.identity().settings;
                    (
                        format!("note: {name} at {shape} uses tuned settings {settings} (--no-tuned turns this off)"),
                        tuned,
                    )
                }
                Err(cause) => {
                    let effect = format!("{name} at {shape} uses the defaults, not its tuned settings");
                    (format!("warning: {effect}: {cause}; run `lltm-bench tune` again"), cell.clone())
                }
            };
            output::note(printable(&note));
            cell
        };
        cells.iter().map(choose).collect()
    }
}

fn tuned(cell: &Cell, args: &CellArgs, shape: Shape, dtype: Dtype, clock: ClockKind) -> Result<Option<Cell>> {
    let identity = cell.identity();
    let subject = match cell.device() {
        Device::Cpu if identity.instruction_set.is_some() => Subject::Cpu,
        Device::Cuda(index) if identity.kernel_hash.is_some() => {
            Subject::Cuda { target: Target::Gpu(index), source: Box::new(args.source()?), clock: Some(clock) }
        }
        _ => return Ok(None),
    };
    winners::tuned_cell(&subject, shape, dtype)
}
