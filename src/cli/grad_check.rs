//! `lltm-bench grad-check`.

use super::{
    cells::{CellArgs, ShapeArgs},
    modules::ModuleArgs,
    output,
};
use crate::{
    Result,
    run::{BuiltIn, GradientCheck},
};

#[derive(clap::Args)]
#[command(mut_arg("batch_size", |arg| arg.help("Batch size [default: 3]")))]
#[command(mut_arg("features", |arg| arg.help("Input features [default: 17]")))]
#[command(mut_arg("state_size", |arg| arg.help("State size [default: 5]")))]
pub struct Args {
    #[arg(value_name = "IMPL", required_unless_present = "module")]
    implementation: Option<BuiltIn>,
    #[command(flatten)]
    shape: ShapeArgs,
    /// Compare random projections of the Jacobian, not all of it. Large shapes always do
    #[arg(long)]
    fast: bool,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    modules: ModuleArgs,
}

pub fn run(args: Args) -> Result<()> {
    let check = GradientCheck {
        choice: args.cells.choice(),
        code: args.modules.code(),
        built_in: args.implementation.unwrap_or(BuiltIn::Py),
        shape: args.shape.given(GradientCheck::USUAL_SHAPE),
        fast: args.fast,
    };
    check.run()?;
    output::line("Ok")
}
