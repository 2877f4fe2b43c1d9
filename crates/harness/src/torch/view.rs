//! A tensor's layout, and a new tensor, each in one call.

use tch::{Device, Kind, Tensor};

use super::{ffi, last_error, lend, require, take};
use crate::{Error, Result};

/// The dtypes that kernels take, with their numbers as a `c10::ScalarType`.
const SCALAR_TYPES: [(Kind, i32); 4] = [(Kind::Float, 6), (Kind::Double, 7), (Kind::Half, 5), (Kind::BFloat16, 15)];

/// A tensor's layout at one moment.
#[derive(Clone, Copy, Default)]
pub struct View {
    raw: ffi::LltmView,
    sizes: [usize; 4],
}

impl View {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let mut raw = ffi::LltmView::default();
        // SAFETY: both pointers are valid for the call.
        require(unsafe { ffi::lltm_view(lend(tensor), &mut raw) })?;
        let [first, second, third] = raw.sizes.map(|size| size as usize);
        Ok(Self { raw, sizes: [first, second, third, 0] })
    }

    /// The view of a dense floating-point tensor on the CPU or CUDA. For any other tensor, the error calls it `name`.
    pub fn of_usable(name: &str, tensor: &Tensor) -> Result<Self> {
        let view = Self::of(tensor)?;
        view.require_usable(name, tensor).map(|()| view)
    }

    /// The other methods mean something only once this has passed.
    pub fn require_usable(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let fault = match self.raw {
            ffi::LltmView { defined: false, .. } => "is undefined; expected a tensor".into(),
            _ if self.kind().is_none() => {
                format!(
                    "is {}; expected f32 or f64, or f16 or bf16",
                    tensor.f_kind().map_or("exotic".into(), |kind| format!("{kind:?}"))
                )
            }
            ffi::LltmView { device: -2, .. } => "is on another kind of device; expected the CPU or CUDA".into(),
            ffi::LltmView { plain: false, .. } => "is sparse or a lazy view; expected a dense tensor".into(),
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!("`{name}` {fault}")))
    }

    /// A tensor of higher rank than 3 shows as one of rank 4, which fits nothing.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes[..(self.raw.rank as usize).min(4)]
    }

    pub fn strides(&self) -> &[i64] {
        &self.raw.strides[..(self.raw.rank as usize).min(3)]
    }

    /// Null for an empty tensor.
    pub fn data<T>(&self) -> *mut T {
        self.raw.data.cast()
    }

    /// Bytes from the first element to the end of the last.
    pub fn extent(&self) -> usize {
        let axes = self.sizes().iter().zip(self.strides());
        let last = axes.map(|(size, &stride)| Some(size.checked_sub(1)? * stride as usize)).sum::<Option<usize>>();
        last.map_or(0, |last| (last + 1) * self.element_bytes())
    }

    /// Absent for a dtype that no kernel takes.
    pub fn kind(&self) -> Option<Kind> {
        SCALAR_TYPES.iter().find(|(_, number)| *number == self.raw.scalar_type).map(|&(kind, _)| kind)
    }

    fn element_bytes(&self) -> usize {
        self.kind().map_or(0, Kind::elt_size_in_bytes)
    }

    /// One step of a `[T, B, N]` tensor, as `select` would give it.
    pub fn step(mut self, step: usize) -> Option<Self> {
        let [steps, rows, columns] = self.raw.sizes;
        let [step_stride, row_stride, column_stride] = self.raw.strides;
        self.raw.data = self.raw.data.wrapping_byte_add(step * step_stride as usize * self.element_bytes());
        (self.raw.sizes, self.raw.strides) = ([rows, columns, 0], [row_stride, column_stride, 0]);
        self.sizes = [rows as usize, columns as usize, 0, 0];
        (std::mem::replace(&mut self.raw.rank, 2) == 3 && step < steps as usize).then_some(self)
    }

    /// Some rows of a matrix.
    pub fn rows(mut self, first: usize, count: usize) -> Option<Self> {
        let fits = self.raw.rank == 2 && first + count <= self.sizes[0];
        self.raw.data = self.raw.data.wrapping_byte_add(first * self.raw.strides[0] as usize * self.element_bytes());
        (self.raw.sizes[0], self.sizes[0]) = (count as i64, count);
        fits.then_some(self)
    }

    pub fn device(&self) -> Device {
        usize::try_from(self.raw.device).map_or(Device::Cpu, Device::Cuda)
    }

    pub fn is_contiguous(&self) -> bool {
        self.raw.contiguous
    }

    /// Whether [`data`](Self::data) is the address of elements of this kind on this device.
    #[inline]
    pub fn has_elements_of(&self, kind: Kind, device: Device) -> bool {
        self.raw.plain && self.kind() == Some(kind) && self.device() == device
    }

    /// Whether [`data`](Self::data) is the address of exactly `count` adjacent elements of this kind on this device.
    #[inline]
    pub fn holds(&self, count: usize, kind: Kind, device: Device) -> bool {
        self.has_elements_of(kind, device) && self.is_contiguous() && self.sizes().iter().product::<usize>() == count
    }

    pub fn requires_grad(&self) -> bool {
        self.raw.requires_grad
    }
}

pub fn empty(sizes: &[usize], kind: Kind, device: Device) -> Result<Tensor> {
    let known = SCALAR_TYPES.iter().find(|(known, _)| *known == kind);
    let &(_, scalar_type) = known.ok_or_else(|| Error::Invalid(format!("no kernel takes {kind:?}")))?;
    let device = if let Device::Cuda(index) = device { index as i32 } else { -1 };
    const { assert!(size_of::<usize>() == size_of::<i64>()) };
    // SAFETY: the sizes are read as i64, which is as wide, and the bridge hands the tensor over.
    let tensor = unsafe { take(ffi::lltm_empty(sizes.as_ptr().cast(), sizes.len() as _, scalar_type, device)) };
    tensor.ok_or_else(last_error)
}
