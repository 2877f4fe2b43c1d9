//! The three implementations, through the library.

mod errors;
mod graphs;
mod launches;
mod low_precision;
mod pool;
mod shapes;
mod values;

use lltm::unstable::{
    cell::{
        Cell, Dtype, PerInput, Shape, cpu,
        cuda::Source,
        op::{INPUT_NAMES, LltmOp, Values, generate, incoming, inputs},
    },
    check::{Passes, Reference},
    op::{Call, Case, Implementation, NamedTensors, Op},
};
use tch::{Device, Tensor};

use crate::support::{has_gpu, target};

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::F64];
const LIBRARY: &str = "FORWARD_PLAN=library,BACKWARD_PLAN=library";
const FUSED: &str = "FORWARD_PLAN=fused,BACKWARD_PLAN=fused";

fn cpp(settings: &str) -> Cell {
    Cell::fused(Device::Cpu, &settings.parse().unwrap()).unwrap()
}

fn cuda(settings: &str, checked: bool) -> Cell {
    Cell::cuda(target(checked), &Source::built_in(), &settings.parse().unwrap()).unwrap()
}

/// `py`, `cpp` and `cuda`.
fn three() -> Vec<Cell> {
    let mut cells = vec![Cell::naive(Device::Cpu), cpp(""), cuda("", false), cuda(FUSED, false)];
    if has_gpu() {
        cells.extend([Cell::naive(Device::Cuda(0)), Cell::tensor_ops(Device::Cuda(0)), cuda(LIBRARY, false)]);
    }
    cells
}

/// Every path: each plan and division of work at each instruction set that this CPU has.
fn every_variant() -> Vec<Cell> {
    let device = target(true).device();
    let mut cells =
        vec![Cell::naive(device), Cell::tensor_ops(device), cuda("", true), cuda(FUSED, true), cuda(LIBRARY, true)];
    for set in cpu::instruction_sets() {
        let threads = "FORWARD_THREADS=3,BACKWARD_THREADS=3";
        for variant in [
            "",
            &format!("{LIBRARY},{threads}"),
            &format!("FORWARD_PLAN=dot,FORWARD_SPLIT=columns,BACKWARD_SPLIT=columns,{threads}"),
            &format!("FORWARD_PLAN=dot,FORWARD_SPLIT=rows,BACKWARD_SPLIT=rows,{threads}"),
            &format!("FORWARD_PLAN=lanes,FORWARD_SPLIT=columns,{threads}"),
            &format!("FORWARD_PLAN=lanes,FORWARD_SPLIT=rows,{threads}"),
            &format!("FORWARD_PLAN=panels,FORWARD_SPLIT=rows,BACKWARD_SPLIT=columns,{threads}"),
            &format!(
                "FORWARD_PLAN=panels,FORWARD_SPLIT=columns,BACKWARD_DEPTH_BLOCK=7,BACKWARD_COLUMN_BLOCK=1,{threads}"
            ),
        ] {
            cells.push(cpp(&format!("ISA={set},{variant}")));
        }
    }
    cells
}

fn case(shape: Shape, dtype: Dtype) -> Case {
    generate(shape, dtype, Values::Normal, 7).unwrap()
}

fn solved(case: Case) -> Reference {
    Reference::of(&LltmOp, case).unwrap()
}

/// A copy on the cell's device.
fn placed(cell: &Cell, case: &Case) -> Case {
    case.map(|_, tensor| Ok(tensor.to_device(cell.device()).copy())).unwrap()
}

fn leaves(cell: &Cell, case: &Case) -> NamedTensors {
    lltm::unstable::cell::op::leaves(case, cell.device()).unwrap()
}

/// Through autograd, on a case that is on the cell's device.
fn run(cell: &Cell, case: &Case, wanted: &[&str]) -> NamedTensors {
    cell.call(&Call::through_autograd(case, wanted)).unwrap()
}

fn answers(new_h: Tensor, new_cell: Tensor, gradients: impl IntoIterator<Item = Tensor>) -> NamedTensors {
    [("new_h", new_h), ("new_cell", new_cell)]
        .into_iter()
        .chain(PerInput::GRADIENT_NAMES.into_iter().zip(gradients))
        .collect()
}

#[track_caller]
fn assert_right(cell: &Cell, reference: &Reference, found: &NamedTensors, wanted: &[&str]) {
    let verdicts = reference.judge(found, Passes::Both, wanted);
    assert_eq!(verdicts.len(), 2 + wanted.len());
    if let Some(stop) = verdicts.into_iter().find_map(Result::err) {
        panic!("{:?} at {}: {stop:?}", cell.identity(), reference.case);
    }
}
