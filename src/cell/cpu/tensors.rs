//! Checks tensors, and gives the kernels their addresses.

use tch::{Device, Kind};

use super::kernels::{
    gates::Incoming,
    matrix::Matrix,
    simd::{Narrow, Real},
    stored::Stored,
};
use crate::{
    Result,
    cell::{Dtype, Shape, misfit, slab::Slab},
    torch::View,
};

pub trait Element: Real {
    const KIND: Kind;
}

impl Element for f32 {
    const KIND: Kind = Kind::Float;
}

impl Element for f64 {
    const KIND: Kind = Kind::Double;
}

/// A tensor's memory as a matrix. It fails unless the tensor is that many adjacent `T`s on the CPU.
pub fn dense<'a, T: Element>(
    name: &str,
    tensor: impl Into<Slab<'a>>,
    rows: usize,
    columns: usize,
) -> Result<Matrix<T>> {
    let view = tensor.into().view(name)?;
    let elements = rows.saturating_mul(columns);
    if !view.holds(elements, T::KIND, Device::Cpu) {
        return Err(misfit(name));
    }
    Ok(Matrix::new(view.data(), elements, columns))
}

pub fn dense_if_any<'a, T: Element>(
    name: &str,
    tensor: Option<impl Into<Slab<'a>>>,
    rows: usize,
    columns: usize,
) -> Result<Option<Matrix<T>>> {
    tensor.map(|tensor| dense(name, tensor, rows, columns)).transpose()
}

/// It fails unless the tensor is that many adjacent elements of `dtype` on the CPU, whose sums are `T`s.
pub fn stored<'a, T: Element>(
    dtype: Dtype,
    name: &str,
    tensor: impl Into<Slab<'a>>,
    rows: usize,
    columns: usize,
) -> Result<Stored<T>> {
    let view = tensor.into().view(name)?;
    let is_dense = view.holds(rows.saturating_mul(columns), dtype.kind(), Device::Cpu);
    of_view(&view, dtype, columns).filter(|_| is_dense).ok_or_else(|| misfit(name))
}

pub fn stored_if_any<'a, T: Element>(
    dtype: Dtype,
    name: &str,
    tensor: Option<impl Into<Slab<'a>>>,
    rows: usize,
    columns: usize,
) -> Result<Option<Stored<T>>> {
    tensor.map(|tensor| stored(dtype, name, tensor, rows, columns)).transpose()
}

fn of_view<T: Element>(view: &View, dtype: Dtype, stride: usize) -> Option<Stored<T>> {
    let elements = view.extent() / dtype.bytes();
    let narrow = |narrow| Stored::of_narrow(view.data(), elements, stride, narrow);
    (view.has_elements_of(dtype.kind(), Device::Cpu) && dtype.of_sums().kind() == T::KIND).then(|| match dtype {
        Dtype::F16 => narrow(Narrow::F16),
        Dtype::Bf16 => narrow(Narrow::Bf16),
        Dtype::F32 | Dtype::F64 => Matrix::new(view.data(), elements, stride).into(),
    })
}

/// An output's gradient with any strides, and its stride between steps. It fails unless the tensor is of `dtype` on the
/// CPU, with the sizes that `new_h` has at this shape.
pub fn incoming<'a, T: Element>(
    dtype: Dtype,
    name: &str,
    tensor: impl Into<Slab<'a>>,
    shape: Shape,
) -> Result<(Incoming<T>, usize)> {
    let view = tensor.into().view(name)?;
    let (steps, batch, state, row_stride, column_stride) = match (view.sizes(), view.strides()) {
        (&[batch, state], &[row, column]) => (None, batch, state, row, column),
        (&[steps, batch, state], &[_, row, column]) => (Some(steps), batch, state, row, column),
        _ => return Err(misfit(name)),
    };
    let fits = Shape { steps, batch, state, ..shape } == shape;
    let rows = of_view(&view, dtype, row_stride as usize).filter(|_| fits).ok_or_else(|| misfit(name))?;
    let step_stride = if steps.is_some() { view.strides()[0] as usize } else { 0 };
    Ok((Incoming { rows, column_stride: column_stride as usize }, step_stride))
}

/// A `[B, S]` gradient.
pub fn incoming_step<'a, T: Element>(
    dtype: Dtype,
    name: &str,
    tensor: Option<impl Into<Slab<'a>>>,
    shape: Shape,
) -> Result<Option<Incoming<T>>> {
    tensor.map(|tensor| incoming(dtype, name, tensor, shape.over(None)).map(|(gradient, _)| gradient)).transpose()
}
