//! Checks tensors, and gives the kernels their addresses.

use tch::{Device, Kind};

use super::kernels::{gates::Incoming, matrix::Matrix, simd::Real};
use crate::{
    Result,
    cell::{Shape, misfit, slab::Slab},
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

/// An output's gradient with any strides, and its stride between steps. It fails unless the tensor is `T`s on the CPU,
/// with the sizes that `new_h` has at this shape.
pub fn incoming<'a, T: Element>(name: &str, tensor: impl Into<Slab<'a>>, shape: Shape) -> Result<(Incoming<T>, usize)> {
    let view = tensor.into().view(name)?;
    let (steps, batch, state, row_stride, column_stride) = match (view.sizes(), view.strides()) {
        (&[batch, state], &[row, column]) => (None, batch, state, row, column),
        (&[steps, batch, state], &[_, row, column]) => (Some(steps), batch, state, row, column),
        _ => return Err(misfit(name)),
    };
    if (Shape { steps, batch, state, ..shape }) != shape || !view.has_elements_of(T::KIND, Device::Cpu) {
        return Err(misfit(name));
    }
    let rows = Matrix::new(view.data(), view.extent() / size_of::<T>(), row_stride as usize);
    let step_stride = if steps.is_some() { view.strides()[0] as usize } else { 0 };
    Ok((Incoming { rows, column_stride: column_stride as usize }, step_stride))
}

/// A `[B, S]` gradient.
pub fn incoming_step<'a, T: Element>(
    name: &str,
    tensor: Option<impl Into<Slab<'a>>>,
    shape: Shape,
) -> Result<Option<Incoming<T>>> {
    tensor.map(|tensor| incoming(name, tensor, shape.over(None)).map(|(gradient, _)| gradient)).transpose()
}
