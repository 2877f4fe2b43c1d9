//! A step's tensors as addresses with no memory behind them.

use crate::{
    cell::{
        Dtype, Shape,
        cuda::contract::{LltmBackward, LltmForward, LltmGradient, LltmScratch},
    },
    gpu::virtual_gpu::control::{Extent, ExtentContents},
};

/// Far more than the largest tensor, and far below the addresses that a process has.
const TENSOR_SPACING: u64 = 1 << 40;

struct Tensors {
    dtype: Dtype,
    extents: Vec<Extent>,
}

impl Tensors {
    fn add(&mut self, name: &str, elements: usize) -> *mut u8 {
        self.add_bytes(name, elements * self.dtype.bytes())
    }

    fn add_bytes(&mut self, name: &str, bytes: usize) -> *mut u8 {
        let start = (self.extents.len() as u64 + 1) * TENSOR_SPACING;
        self.extents.push(Extent {
            name: format!("`{name}`"),
            start,
            bytes: bytes as u64,
            contents: ExtentContents::Sparse,
        });
        start as *mut u8
    }
}

pub struct SparseArguments {
    pub forward: LltmForward<u8>,
    pub backward: LltmBackward<u8>,
    pub extents: Vec<Extent>,
}

impl SparseArguments {
    pub fn new(shape: Shape, dtype: Dtype, workspace_bytes: usize) -> Self {
        let Shape { batch, features, state, .. } = shape;
        let mut tensors = Tensors { dtype, extents: Vec::new() };
        let workspace = tensors.add_bytes("workspace", workspace_bytes).cast();
        let scratch = LltmScratch { workspace, ..LltmScratch::default() };
        let cells = batch * state;
        let parameters = 3 * state * shape.depth();
        let forward = LltmForward {
            input: tensors.add("input", batch * features),
            weights: tensors.add("weights", parameters),
            bias: tensors.add("bias", 3 * state),
            old_h: tensors.add("old_h", cells),
            old_cell: tensors.add("old_cell", cells),
            new_h: tensors.add("new_h", cells),
            new_cell: tensors.add("new_cell", cells),
            saved: tensors.add_bytes("saved", 4 * cells * dtype.of_sums().bytes()),
            scratch,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            ..LltmForward::default()
        };
        let [grad_h, grad_cell] = ["grad_h", "grad_cell"].map(|name| LltmGradient {
            data: tensors.add(name, cells),
            row_stride: state as i64,
            column_stride: 1,
            ..LltmGradient::default()
        });
        let backward = LltmBackward {
            input: forward.input,
            weights: forward.weights,
            old_h: forward.old_h,
            saved: forward.saved,
            grad_h,
            grad_cell,
            d_gates: tensors.add("d_gates", 3 * cells),
            d_input: tensors.add("d_input", batch * features),
            d_weights: tensors.add("d_weights", parameters),
            d_bias: tensors.add("d_bias", 3 * state),
            d_old_h: tensors.add("d_old_h", cells),
            d_old_cell: tensors.add("d_old_cell", cells),
            joined: tensors.add("joined", batch * shape.depth()),
            batch: forward.batch,
            features: forward.features,
            state: forward.state,
            scratch,
            ..LltmBackward::default()
        };
        Self { forward, backward, extents: tensors.extents }
    }
}
