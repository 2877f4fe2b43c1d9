//! How many warp instructions the emulator runs in a second, on one core, in the built-in kernels.
//!
//!     scripts/cargo bench --bench emulator

use std::time::{Duration, Instant};

use lltm::unstable::{
    cell::{
        Cell, Dtype, PerInput, Shape,
        cuda::Source,
        op::{Recipe, incoming, inputs},
    },
    check::{Passes, Rigour, Verified},
    gpu::{
        Target,
        emulator::{Observation, observe},
    },
    report::{
        statistics::median,
        table::{Style, Table},
    },
};

const SHAPES: [Shape; 3] = [Shape::new(16, 32, 128), Shape::new(7, 131, 127), Shape::new(64, 64, 256)];
const BUDGET: Duration = Duration::from_secs(3);

/// Of one forward and one backward.
fn instructions_per_second(cell: &Cell, verified: &Verified) -> lltm::Result<f64> {
    let direct = cell.direct(None).expect("it has kernels");
    let case = verified.case();
    let inputs = inputs(&case.inputs);
    let incoming = incoming(&case.incoming);
    let began = Instant::now();
    let run = || direct.backward(inputs, &direct.forward(inputs, true)?, incoming, PerInput::all(true));
    let (gradients, findings) = observe(Observation::default(), run)?;
    gradients.map(|_| findings.instructions as f64 / began.elapsed().as_secs_f64())
}

fn main() -> lltm::Result<()> {
    tch::set_num_threads(1);
    let settings = "FORWARD_PLAN=fused,BACKWARD_PLAN=fused".parse()?;
    let cell = |checked| Cell::cuda(Target::emulator(checked), &Source::built_in(), &settings);
    let cells = [cell(false)?, cell(true)?];
    let mut table = Table::new(["shape", "dtype", "unchecked, millions a second", "checked"]);
    for (shape, dtype) in SHAPES.into_iter().flat_map(|shape| [(shape, Dtype::F32), (shape, Dtype::F64)]) {
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(42, Passes::Both)?;
        let verified = [Verified::new(&cells[0], &trial)?, Verified::new(&cells[1], &trial)?];
        let began = Instant::now();
        let mut rates = [Vec::new(), Vec::new()];
        while began.elapsed() < BUDGET {
            for ((cell, verified), rates) in cells.iter().zip(&verified).zip(&mut rates) {
                rates.push(instructions_per_second(cell, verified)?);
            }
        }
        let medians = rates.map(|rates| format!("{:.0}", median(&rates) / 1e6));
        table.row([shape.to_string(), dtype.to_string()].into_iter().chain(medians));
    }
    println!("{}", table.render(Style::Markdown));
    Ok(())
}
