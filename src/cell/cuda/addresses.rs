//! Gives the addresses of a pass's tensors, once it has checked that each is what the kernels take it for.

use std::{ffi::c_void, ptr};

use tch::{Device, Kind, Tensor};

use super::contract::{LltmGradient, LltmPacking};
use crate::{
    Result,
    cell::{Dtype, Shape, misfit, slab::Slab},
    gpu::virtual_gpu::control::{Extent, ExtentContents},
    torch::View,
};

/// It also collects the tensors' extents, which the emulator needs.
pub struct Addresses {
    pub shape: Shape,
    pub dtype: Dtype,
    device: Device,
    tensors: Vec<(&'static str, View, ExtentContents)>,
}

impl Addresses {
    /// A [`View`] knows only floating types, so 64-bit counts are viewed as the one of their size.
    pub const COUNT_KIND: Kind = Kind::Double;

    pub fn new(shape: Shape, dtype: Dtype, device: Device) -> Self {
        Self { shape, dtype, device, tensors: Vec::with_capacity(13) }
    }

    pub fn extents(&self) -> Vec<Extent> {
        let extent = |&(name, view, contents): &(&str, View, _)| Extent {
            name: format!("`{name}`"),
            start: view.data::<c_void>() as u64,
            bytes: view.extent() as u64,
            contents,
        };
        self.tensors.iter().map(extent).collect()
    }

    /// Of a contiguous tensor of `elements`, or null for none.
    fn dense(
        &mut self,
        name: &'static str,
        tensor: Option<Slab>,
        (elements, kind): (usize, Kind),
        contents: ExtentContents,
    ) -> Result<*mut u8> {
        let Some(tensor) = tensor else { return Ok(ptr::null_mut()) };
        let view = tensor.view(name)?;
        if !view.holds(elements, kind, self.device) {
            return Err(misfit(name));
        }
        self.tensors.push((name, view, contents));
        Ok(view.data())
    }

    pub fn input<'a>(
        &mut self,
        name: &'static str,
        tensor: impl Into<Option<Slab<'a>>>,
        elements: usize,
    ) -> Result<*const u8> {
        Ok(self.dense(name, tensor.into(), (elements, self.dtype.kind()), ExtentContents::ReadOnly)?)
    }

    pub fn output<'a>(
        &mut self,
        name: &'static str,
        tensor: impl Into<Option<Slab<'a>>>,
        elements: usize,
    ) -> Result<*mut u8> {
        self.dense(name, tensor.into(), (elements, self.dtype.kind()), ExtentContents::Uninitialised)
    }

    /// In the dtype of sums.
    pub fn wide_input(&mut self, name: &'static str, tensor: Option<Slab>, elements: usize) -> Result<*const u8> {
        Ok(self.dense(name, tensor, (elements, self.dtype.of_sums().kind()), ExtentContents::ReadOnly)?)
    }

    pub fn wide_output(&mut self, name: &'static str, tensor: Option<Slab>, elements: usize) -> Result<*mut u8> {
        self.dense(name, tensor, (elements, self.dtype.of_sums().kind()), ExtentContents::Uninitialised)
    }

    /// `counts` has the starts of a packed batch's steps, and then its rows' lengths.
    pub fn packing(&mut self, counts: Option<&Tensor>) -> Result<LltmPacking> {
        let Some(counts) = counts else { return Ok(LltmPacking::default()) };
        let start_count = self.shape.step_count() + 1;
        let size = (start_count + self.shape.batch, Self::COUNT_KIND);
        let starts = self.dense("packing", Some(counts.into()), size, ExtentContents::ReadOnly)?.cast::<i64>();
        Ok(LltmPacking { starts, lengths: starts.wrapping_add(start_count) })
    }

    /// Puts a cell state, or its gradient, second if it is wider than the other tensors, and otherwise first.
    pub fn by_width<'a>(&self, tensor: impl Into<Option<Slab<'a>>>) -> Result<(Option<Slab<'a>>, Option<Slab<'a>>)> {
        Ok(match tensor.into() {
            Some(tensor)
                if self.dtype.is_16_bit() && tensor.view("the cell state")?.kind() != Some(self.dtype.kind()) =>
            {
                (None, Some(tensor))
            }
            other => (other, None),
        })
    }

    /// `[B, S]`, with any strides.
    pub fn gradient(&mut self, name: &'static str, tensor: Option<Slab>) -> Result<LltmGradient<u8>> {
        self.strided(name, tensor, &[self.shape.batch, self.shape.state]).map(|(gradient, _)| gradient)
    }

    /// A gradient of two or three axes, with any strides, and its stride between steps if it has three.
    pub fn strided(
        &mut self,
        name: &'static str,
        tensor: Option<Slab>,
        sizes: &[usize],
    ) -> Result<(LltmGradient<u8>, i64)> {
        let Some(tensor) = tensor else { return Ok(Default::default()) };
        let view = tensor.view(name)?;
        let fits = view.sizes() == sizes && view.has_elements_of(self.dtype.kind(), self.device);
        let (true, &[ref earlier @ .., row_stride, column_stride]) = (fits, view.strides()) else {
            return Err(misfit(name));
        };
        self.tensors.push((name, view, ExtentContents::ReadOnly));
        let gradient = LltmGradient { data: view.data(), row_stride, column_stride, ..LltmGradient::default() };
        Ok((gradient, earlier.first().copied().unwrap_or(0)))
    }
}
