//! The three implementations, through the library.

mod errors;
mod graphs;
mod launches;
mod shapes;
mod values;

use lltm::unstable::{
    cell::{Cell, Dtype, Shape, cpu, cuda::Source},
    check::{Answers, Case, Reference, Values},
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
    let mut cells = vec![Cell::naive(Device::Cpu), cpp(""), cuda(FUSED, false)];
    if has_gpu() {
        cells.extend([Cell::naive(Device::Cuda(0)), Cell::tensor_ops(Device::Cuda(0)), cuda(LIBRARY, false)]);
    }
    cells
}

/// Every path: each plan and division of work at each instruction set that this CPU has.
fn every_variant() -> Vec<Cell> {
    let device = target(true).device();
    let mut cells = vec![Cell::naive(device), Cell::tensor_ops(device), cuda(FUSED, true), cuda(LIBRARY, true)];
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
    Case::generate(shape, dtype, Values::Normal, 7).unwrap()
}

fn incoming(case: &Case, device: Device) -> [Option<Tensor>; 2] {
    case.incoming.each_ref().map(|gradient| gradient.as_ref().map(|gradient| gradient.to_device(device)))
}

#[track_caller]
fn assert_right(cell: &Cell, reference: &Reference, found: &Answers, wanted: [bool; 7]) {
    if let Err(error) = reference.judge(found, wanted) {
        panic!("{:?} at {} {}: {error}", cell.identity(), reference.case.shape, reference.case.dtype);
    }
}
