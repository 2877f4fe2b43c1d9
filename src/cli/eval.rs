//! `lltm-bench eval`.

use std::path::PathBuf;

use clap::ValueEnum;

use super::{
    cells::{CellArgs, DtypeArgs},
    eval_model, output,
    paths::OutputPath,
};
use crate::{
    Error, Result,
    cell::{Shape, op},
    memory,
    op::{Call, Implementation},
    run::BuiltIn,
    tensors,
};

#[derive(clap::Args)]
pub struct Args {
    /// py, cpp, cuda, or the name of a model
    #[arg(value_name = "IMPL|MODEL")]
    name: String,
    /// The tensors to run on (.safetensors or .npz)
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// Where to write the results (.safetensors or .npz)
    #[arg(short, long, value_name = "FILE")]
    output: OutputPath,
    /// A model's torchvision state dict, as safetensors
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// The inputs' length in steps, which is checked
    #[arg(long, value_name = "T")]
    steps: Option<usize>,
    #[command(flatten)]
    dtype: DtypeArgs,
    #[command(flatten)]
    cells: CellArgs,
}

pub fn run(args: Args) -> Result<()> {
    let choice = args.cells.choice();
    let numbers = args.dtype.numbers();
    numbers.apply(args.name == "cuda" || choice.asks_for_gpu())?;
    let Ok(implementation) = BuiltIn::from_str(&args.name, false) else {
        let device = choice.machine.apply()?;
        return eval_model::run(&args.name, args.weights.as_deref(), &args.inputs, &args.output, device);
    };
    if args.weights.is_some() {
        return Err(Error::Invalid("--weights goes with a model; the cell's weights belong in --inputs".into()));
    }
    tensors::check_writable(&args.output)?;
    let (case, ignored) = op::read(&args.inputs, numbers.chosen, None)?;
    output::note_ignored(&ignored);
    let shape = Shape::from(&case.dimensions);
    if let Some(steps) = args.steps.filter(|&steps| steps != shape.step_count()) {
        return Err(Error::file(&args.inputs, format!("its shape is {shape}, and --steps is {steps}")));
    }
    // No reference is computed, so this needs much less than a check.
    memory::require(&format!("shape {shape}"), op::memory_needed(shape) / 3.0, memory::available())?;
    let cell = choice.one(implementation)?;
    let case = case.map(|_, tensor| Ok(tensor.f_to_device(cell.device())?))?;
    match op::incoming(&case.incoming) {
        [Some(_), None] => output::note("note: there is no `grad_cell`, so it is taken as zero"),
        [None, Some(_)] => output::note("note: there is no `grad_h`, so it is taken as zero"),
        _ => {}
    }
    let wanted = if case.incoming.is_empty() { &[][..] } else { &op::INPUT_NAMES };
    let answers = cell.call(&Call::through_autograd(&case, wanted))?;
    tensors::write(&args.output, &answers.iter().collect::<Vec<_>>())
}
