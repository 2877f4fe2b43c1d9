//! Tensors that show misuse: they start poisoned, and lie between poisoned margins.

use std::cell::RefCell;

use tch::{Device, Kind, Tensor};

use crate::{
    Error, Result,
    cell::{Allocator, Dtype, Problem},
};

/// Elements on each side. It keeps the allocator's alignment.
const MARGIN: i64 = 256;
/// A NaN that arithmetic does not make by itself. It is the same one in f32 and f64.
const POISON_F32: u32 = 0x7fc0_dead;
const POISON_F64: u64 = 0x7ff8_1bd5_a000_0000;

pub fn is_poison(value: f64) -> bool {
    value.abs().to_bits() == POISON_F64
}

fn integers(dtype: Dtype) -> (Kind, i64) {
    if dtype == Dtype::F32 { (Kind::Int, POISON_F32.into()) } else { (Kind::Int64, POISON_F64 as i64) }
}

struct Buffer {
    name: &'static str,
    /// The margins and the tensor, as integers.
    bits: Tensor,
    start: i64,
    length: i64,
    poison: i64,
    /// What an input must still hold afterwards.
    original: Option<Tensor>,
}

/// Which tensors are moved one element off the allocator's alignment.
#[derive(Clone, Copy, PartialEq)]
pub enum Misaligned {
    None,
    Only(&'static str),
    All,
}

pub struct Guards {
    misaligned: Misaligned,
    buffers: RefCell<Vec<Buffer>>,
}

impl Guards {
    pub fn new(misaligned: Misaligned) -> Self {
        Self { misaligned, buffers: RefCell::default() }
    }

    fn allocate(&self, name: &'static str, sizes: &[i64], dtype: Dtype, device: Device) -> Result<Tensor> {
        let shift = i64::from([Misaligned::All, Misaligned::Only(name)].contains(&self.misaligned));
        let ((kind, poison), start, length) = (integers(dtype), MARGIN + shift, sizes.iter().product());
        let bits = Tensor::f_full([start + length + MARGIN], poison, (kind, device))?;
        let tensor = bits.f_view_dtype(dtype.kind())?.f_narrow(0, start, length)?.f_view(sizes)?;
        self.buffers.borrow_mut().push(Buffer { name, bits, start, length, poison, original: None });
        Ok(tensor.f_detach()?)
    }

    /// A guarded copy of an input.
    pub fn input(&self, name: &'static str, values: &Tensor, dtype: Dtype, device: Device) -> Result<Tensor> {
        let mut tensor = self.allocate(name, &values.size(), dtype, device)?;
        tensor.f_copy_(values)?;
        let mut buffers = self.buffers.borrow_mut();
        buffers.last_mut().map_or(Ok(()), Buffer::remember)?;
        Ok(tensor)
    }

    /// Takes the inputs' present contents as their own, after the checker has changed them.
    pub fn accept_inputs(&self) -> Result<()> {
        self.buffers.borrow_mut().iter_mut().filter(|buffer| buffer.original.is_some()).try_for_each(Buffer::remember)
    }

    /// Fails if a margin or an input has changed.
    pub fn inspect(&self) -> Result<()> {
        for Buffer { name, bits, start, length, poison, original } in self.buffers.borrow().iter() {
            for (margin, place) in [
                (bits.f_narrow(0, 0, *start)?, "before the start"),
                (bits.f_narrow(0, start + length, MARGIN)?, "past the end"),
            ] {
                if margin.f_ne(*poison)?.f_any()?.f_int64_value(&[])? != 0 {
                    return Err(Error::Failed(format!("out-of-bounds write {place} of `{name}`")));
                }
            }
            if let Some(original) = original
                && !bits.f_equal(original)?
            {
                let element = bits.f_ne_tensor(original)?.f_nonzero()?.f_int64_value(&[0, 0])? - start;
                return Err(Error::Failed(format!("write to an input: element {element} of `{name}` has changed")));
            }
        }
        Ok(())
    }
}

impl Buffer {
    fn remember(&mut self) -> Result<()> {
        self.original = Some(self.bits.f_add_scalar(0)?);
        Ok(())
    }
}

impl Allocator for Guards {
    fn empty(&self, name: &'static str, sizes: &[usize], problem: &Problem) -> Result<Tensor> {
        self.allocate(name, &sizes.iter().map(|&size| size as i64).collect::<Vec<_>>(), problem.dtype, problem.device)
    }
}
