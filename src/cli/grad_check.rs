//! `lltm-bench grad-check`.

use super::{
    cells::{CellArgs, Implementation, ShapeArgs},
    output,
};
use crate::{
    Error, Result,
    cell::{Dtype, Shape},
    check::{Case, Values, check_jacobian, check_projections, jacobian_is_affordable},
};

#[derive(clap::Args)]
#[command(mut_arg("batch_size", |arg| arg.help("Batch size [default: 3]")))]
#[command(mut_arg("features", |arg| arg.help("Input features [default: 17]")))]
#[command(mut_arg("state_size", |arg| arg.help("State size [default: 5]")))]
pub struct Args {
    #[arg(value_name = "IMPL")]
    implementation: Implementation,
    #[command(flatten)]
    shape: ShapeArgs,
    /// Compare random projections of the Jacobian, not all of it. Large shapes always do
    #[arg(long)]
    fast: bool,
    /// Has no effect, since finite differences are always in f64
    #[arg(short, long, hide = true)]
    double: bool,
    #[command(flatten)]
    cells: CellArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (shape, seed) = (args.shape.or(Shape::new(3, 17, 5)), args.cells.machine.seed);
    if shape.batch == 0 {
        return Err(Error::Invalid("--batch-size 0 would prove nothing; it must be at least 1".into()));
    }
    let cell = args.cells.one(args.implementation)?;
    let case = Case::generate(shape, Dtype::F64, Values::Normal, seed)?;
    if args.fast {
        check_projections(&cell, &case, seed)?;
    } else if jacobian_is_affordable(shape) {
        check_jacobian(&cell, &case)?;
    } else {
        output::note(format!("note: the Jacobian at {shape} is large, so random projections of it are compared"));
        check_projections(&cell, &case, seed)?;
    }
    output::line("Ok")
}
