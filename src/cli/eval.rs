//! `lltm-bench eval`.

use std::path::PathBuf;

use clap::ValueEnum;

use super::{
    cells::{CellArgs, DtypeArgs, Implementation},
    eval_model, output,
    save::is_same_file,
};
use crate::{
    Error, Result,
    check::{self, Answers, Case},
    memory, tensors,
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
    output: PathBuf,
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
    if is_same_file(&args.output, &args.inputs) {
        return Err(Error::file(&args.output, "--output would overwrite --inputs"));
    }
    let Ok(implementation) = Implementation::from_str(&args.name, false) else {
        let device = args.cells.machine.apply()?;
        return eval_model::run(&args.name, args.weights.as_deref(), &args.inputs, &args.output, device);
    };
    if args.weights.is_some() {
        return Err(Error::Invalid("--weights goes with a model; the cell's weights belong in --inputs".into()));
    }
    tensors::check_writable(&args.output)?;
    let case = Case::read(&args.inputs)?;
    if let Some(steps) = args.steps.filter(|&steps| steps != case.shape.step_count()) {
        return Err(Error::file(&args.inputs, format!("its shape is {}, and --steps is {steps}", case.shape)));
    }
    // No reference is computed, so this needs much less than a check.
    memory::require(&format!("shape {}", case.shape), check::memory_needed(case.shape) / 3.0, memory::available())?;
    let cell = args.cells.one(implementation)?;
    let kind = if args.dtype.double { args.dtype.dtype() } else { case.dtype }.kind();
    let case = case.map(|tensor| Ok(tensor.f_to_device(cell.device())?.f_to_kind(kind)?))?;
    let incoming = case.incoming.each_ref().map(Option::as_ref);
    match incoming {
        [Some(_), None] => output::note("note: there is no `grad_cell`, so it is taken as zero"),
        [None, Some(_)] => output::note("note: there is no `grad_h`, so it is taken as zero"),
        _ => {}
    }
    let differentiate = incoming.iter().any(Option::is_some);
    let inputs = case.inputs.each_ref().map(|tensor| tensor.detach().set_requires_grad(differentiate));
    let answers = Answers::through_autograd(&cell, inputs.each_ref(), incoming)?;
    tensors::write(&args.output, &answers.named().collect::<Vec<_>>())
}
