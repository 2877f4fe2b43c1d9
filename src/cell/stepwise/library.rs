//! Every launch that a pass asks of libtorch. Each is noted, so that a profile's estimate has them all.

use tch::{Kind, Tensor};

use crate::{
    Result,
    gpu::{
        emulator::note_library,
        virtual_gpu::control::{LibraryWork, Precision},
    },
    torch,
};

/// `tensors` are all that it reads or writes.
fn note(name: &str, tensors: &[&Tensor], multiply_adds: usize) -> Result<()> {
    note_library(|| LibraryWork {
        name: format!("aten::{name}"),
        flops: 2.0 * multiply_adds as f64,
        precision: match tensors[0].kind() {
            Kind::Double => Precision::F64,
            Kind::Half => Precision::F16,
            Kind::BFloat16 => Precision::Bf16,
            _ if torch::tf32_is_chosen() => Precision::Tf32,
            _ => Precision::F32,
        },
        bytes: tensors.iter().map(|tensor| tensor.numel() * tensor.kind().elt_size_in_bytes()).sum::<usize>() as f64,
    })
}

fn multiply_adds(left: &Tensor, right: &Tensor) -> Result<usize> {
    Ok(left.numel() * right.size2()?.1 as usize)
}

/// cuBLAS takes any matrix whose rows or columns are dense, so a block of columns needs no copy.
pub fn product(target: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
    note("mm", &[target, left, right], multiply_adds(left, right)?)?;
    Ok(left.f_mm_out(target, right).map(drop)?)
}

pub fn add_product(target: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
    note("addmm_", &[target, left, right], multiply_adds(left, right)?)?;
    Ok(target.shallow_clone().f_addmm_(left, right).map(drop)?)
}

pub fn biased_product(bias: &Tensor, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let result = bias.f_addmm(left, right)?;
    note("addmm", &[&result, bias, left, right], multiply_adds(left, right)?).map(|()| result)
}

pub fn sum_rows(target: &Tensor, rows: &Tensor) -> Result<()> {
    note("sum", &[target, rows], 0)?;
    Ok(rows.f_sum_intlist_out(target, 0, target.dim() == 2, None).map(drop)?)
}

pub fn join(first: &Tensor, second: &Tensor, axis: i64) -> Result<Tensor> {
    let joined = Tensor::f_cat(&[first, second], axis)?;
    note("cat", &[&joined, first, second], 0).map(|()| joined)
}

pub fn dense(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.is_contiguous() {
        note("copy_", &[tensor, tensor], 0)?;
    }
    Ok(tensor.f_contiguous()?)
}

pub fn select_rows(matrix: &Tensor, rows: &Tensor) -> Result<Tensor> {
    let selected = matrix.f_index_select(0, rows)?;
    note("index_select", &[&selected, &selected], 0).map(|()| selected)
}

/// Zeros, if there are no values.
pub fn fill(target: &Tensor, values: Option<&Tensor>) -> Result<()> {
    let mut target = target.shallow_clone();
    note(if values.is_some() { "copy_" } else { "zero_" }, &[&target], 0)?;
    match values {
        Some(values) => Ok(target.f_copy_(values)?),
        None => Ok(target.f_zero_().map(drop)?),
    }
}
