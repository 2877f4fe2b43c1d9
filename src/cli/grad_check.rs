//! `lltm-bench grad-check`.

use super::{
    cells::{BuiltIn, CellArgs, ShapeArgs},
    modules::{ModuleArgs, Request},
    output,
};
use crate::{
    Error, Result,
    cell::{
        Dtype, Shape,
        op::{LltmOp, Values, generate},
    },
    check::{check_jacobian, check_projections, jacobian_is_affordable},
    op::{Case, Implementation, Op},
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
    /// Has no effect, since finite differences are always in f64
    #[arg(short, long, hide = true)]
    double: bool,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    modules: ModuleArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (shape, built_in) = (args.shape.or(Shape::new(3, 17, 5)), args.implementation.unwrap_or(BuiltIn::Py));
    if shape.batch == 0 {
        return Err(Error::Invalid("--batch-size 0 would prove nothing; it must be at least 1".into()));
    }
    let (on_gpu, is_shape_given) = (built_in == BuiltIn::Cuda, args.shape.is_given());
    let request = Request { on_gpu, shape, is_shape_given, dtype: Some(Dtype::F64) };
    match args.modules.start_alone(&args.cells, request)? {
        Some(user) if !user.module.has_backward() => Err(Error::Failed("there is no backward to check".into())),
        Some(user) => (args.check(&user.module, &*user.op(), &user.case(shape, Dtype::F64)?))
            .inspect_err(|error| args.modules.hint_at_gpu(user.module.target(), error)),
        None => {
            let cell = args.cells.one(built_in)?;
            if !cell.has_backward() {
                return Err(Error::Failed("there is no backward to check".into()));
            }
            args.check(&cell, &LltmOp, &generate(shape, Dtype::F64, Values::Normal, args.cells.machine.seed)?)
        }
    }
}

impl Args {
    fn check(&self, implementation: &dyn Implementation, op: &dyn Op, case: &Case) -> Result<()> {
        if !self.fast && jacobian_is_affordable(case) {
            check_jacobian(implementation, op.signature(), case)?;
            return output::line("Ok");
        }
        if !self.fast {
            let shape = &case.dimensions;
            output::note(format!("note: the Jacobian at {shape} is large, so random projections of it are compared"));
        }
        check_projections(implementation, op.signature(), case, self.cells.machine.seed)?;
        output::line("Ok")
    }
}
