//! Tensors that show misuse: they start poisoned, and lie between poisoned margins.

use std::cell::RefCell;

use tch::{Device, Kind, Tensor};

use crate::{
    Result,
    op::{Allocator, Attempt, Defect, Dtype, Fault, NamedTensors},
};

/// Elements on each side. It keeps the allocator's alignment.
pub const MARGIN: i64 = 256;
/// A NaN that arithmetic does not make by itself. It is the same one in f32 and f64.
const POISON_F32: i64 = 0x7fc0_dead;
const POISON_F64: i64 = 0x7ff8_1bd5_a000_0000;
/// A NaN in both f16 and bf16.
const POISON_16: i64 = 0x7fed;
const POISON_8: i64 = 0x5a;
/// What a module's worker fills new memory with: bytes of 0xff, as f32 and as f64.
const UNWRITTEN: [i64; 2] = [0x7fff_ffff_e000_0000, 0x7fff_ffff_ffff_ffff];

pub fn is_poison(value: f64) -> bool {
    let bits = value.abs().to_bits() as i64;
    bits == POISON_F64 || UNWRITTEN.contains(&bits)
}

/// The integers of the same width, and the poison as one.
fn as_integers(kind: Kind) -> (Kind, i64) {
    match kind.elt_size_in_bytes() {
        1 => (Kind::Uint8, POISON_8),
        2 => (Kind::Int16, POISON_16),
        4 => (Kind::Int, POISON_F32),
        _ => (Kind::Int64, POISON_F64),
    }
}

struct Buffer {
    name: String,
    /// The margins and the tensor, as integers.
    bits: Tensor,
    start: i64,
    length: i64,
    poison: i64,
    /// What an input must still hold afterwards.
    original: Option<Tensor>,
}

/// Which tensors are moved one element off the allocator's alignment.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Misaligned<'a> {
    #[default]
    None,
    Only(&'a str),
    All,
}

pub struct Guards<'a> {
    misaligned: Misaligned<'a>,
    margin: i64,
    buffers: RefCell<Vec<Buffer>>,
}

impl<'a> Guards<'a> {
    pub fn new(misaligned: Misaligned<'a>, margin: i64) -> Self {
        Self { misaligned, margin, buffers: RefCell::default() }
    }

    fn allocate(&self, name: &str, sizes: &[i64], kind: Kind, device: Device) -> Result<Tensor> {
        let shift = i64::from([Misaligned::All, Misaligned::Only(name)].contains(&self.misaligned));
        let (integers, poison) = as_integers(kind);
        let start = self.margin + shift;
        let length = sizes.iter().product();
        let bits = Tensor::f_full([start + length + self.margin], poison, (integers, device))?;
        let tensor = bits.f_view_dtype(kind)?.f_narrow(0, start, length)?.f_view(sizes)?;
        self.buffers.borrow_mut().push(Buffer { name: name.into(), bits, start, length, poison, original: None });
        Ok(tensor.f_detach()?)
    }

    /// A guarded copy of an input.
    pub fn input(&self, name: &str, values: &Tensor, device: Device) -> Result<Tensor> {
        let mut tensor = self.allocate(name, &values.size(), values.kind(), device)?;
        tensor.f_copy_(values)?;
        let mut buffers = self.buffers.borrow_mut();
        buffers.last_mut().map_or(Ok(()), Buffer::remember)?;
        Ok(tensor)
    }

    /// Each tensor with its margins.
    pub fn allocations(&self) -> NamedTensors {
        self.buffers.borrow().iter().map(|buffer| (buffer.name.clone(), buffer.bits.shallow_clone())).collect()
    }

    /// Takes the inputs' present contents as their own, after the checker has changed them.
    pub fn accept_inputs(&self) -> Result<()> {
        self.buffers.borrow_mut().iter_mut().filter(|buffer| buffer.original.is_some()).try_for_each(Buffer::remember)
    }

    /// Fails if a margin or an input has changed.
    pub fn inspect(&self) -> Attempt<()> {
        let broken = |message: String| Err(Fault::new(Defect::Guard, message).into());
        for Buffer { name, bits, start, length, poison, original } in self.buffers.borrow().iter() {
            for (margin, place) in [
                (bits.f_narrow(0, 0, *start)?, "before the start"),
                (bits.f_narrow(0, start + length, self.margin)?, "past the end"),
            ] {
                if margin.f_ne(*poison)?.f_any()?.f_int64_value(&[])? != 0 {
                    return broken(format!("out-of-bounds write {place} of `{name}`"));
                }
            }
            if let Some(original) = original
                && !bits.f_equal(original)?
            {
                let element = bits.f_ne_tensor(original)?.f_nonzero()?.f_int64_value(&[0, 0])? - start;
                return broken(format!("write to an input: element {element} of `{name}` has changed"));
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

impl Allocator for Guards<'_> {
    fn empty(&self, name: &'static str, sizes: &[usize], dtype: Dtype, device: Device) -> Result<Tensor> {
        self.allocate(name, &sizes.iter().map(|&size| size as i64).collect::<Vec<_>>(), dtype.kind(), device)
    }
}
