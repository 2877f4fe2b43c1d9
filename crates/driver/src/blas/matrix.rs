//! cuBLAS's operands, and the checked access to them.

use half::{bf16, f16};
use lltm_protocol::{
    Access, FaultKind,
    control::{LibraryWork, Precision},
};

use crate::{
    context::Device,
    declared,
    heap::{Kind, heap},
    journal,
    mapping::twin_of,
    span::Span,
    status::{Result, Status},
    work::{Turn, describe_byte},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    U8,
    I32,
    /// An address, which an `f64` holds exactly.
    Pointer,
}

impl Element {
    /// From a `cudaDataType`.
    pub fn numbered(number: u32) -> Result<Self> {
        Ok(match number {
            0 => Self::F32,
            1 => Self::F64,
            2 => Self::F16,
            3 => Self::I8,
            10 => Self::I32,
            14 => Self::Bf16,
            _ => return Err(super::unsupported(&format!("data type {number}"))),
        })
    }

    pub fn bytes(self) -> u64 {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::Pointer => 8,
        }
    }

    /// # Safety
    /// The host must be able to read an element there.
    pub unsafe fn read(self, address: u64) -> f64 {
        // SAFETY: as the caller says.
        unsafe {
            match self {
                Self::F16 => (address as *const f16).read_unaligned().into(),
                Self::Bf16 => (address as *const bf16).read_unaligned().into(),
                Self::F32 => (address as *const f32).read_unaligned().into(),
                Self::F64 => (address as *const f64).read_unaligned(),
                Self::I8 => (address as *const i8).read().into(),
                Self::U8 => (address as *const u8).read().into(),
                Self::I32 => (address as *const i32).read_unaligned().into(),
                Self::Pointer => (address as *const u64).read_unaligned() as f64,
            }
        }
    }

    /// # Safety
    /// The host must be able to write an element there.
    pub unsafe fn write(self, address: u64, value: f64) {
        // SAFETY: as the caller says.
        unsafe {
            match self {
                Self::F16 => (address as *mut f16).write_unaligned(f16::from_f32(value as f32)),
                Self::Bf16 => (address as *mut bf16).write_unaligned(bf16::from_f32(value as f32)),
                Self::F32 => (address as *mut f32).write_unaligned(value as f32),
                Self::F64 => (address as *mut f64).write_unaligned(value),
                Self::I8 => (address as *mut i8).write(value.round_ties_even() as i8),
                Self::U8 => (address as *mut u8).write(value as u8),
                Self::I32 => (address as *mut i32).write_unaligned(value as i32),
                Self::Pointer => (address as *mut u64).write_unaligned(value as u64),
            }
        }
    }
}

/// A matrix in device memory. A vector has one column.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    /// As the call's documentation has it.
    pub name: &'static str,
    /// Its lowest address.
    pub start: u64,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    /// In elements. With a negative one, the first row has the highest address.
    row_stride: i64,
    column_stride: i64,
}

pub fn size(name: &str, given: impl TryInto<usize>) -> Result<usize> {
    given
        .try_into()
        .ok()
        .filter(|&size| size <= i32::MAX as usize)
        .ok_or_else(|| super::invalid(&format!("{name} is out of range")))
}

impl Matrix {
    /// Stored by columns, which are `leading` elements apart.
    pub fn new(
        name: &'static str,
        start: u64,
        element: Element,
        [rows, columns]: [usize; 2],
        leading: i64,
    ) -> Result<Self> {
        if leading < rows.max(1) as i64 {
            return Err(super::invalid(&format!(
                "the leading dimension of {name} is {leading}, and must be at least {}",
                rows.max(1)
            )));
        }
        Ok(Self { name, start, element, rows, columns, row_stride: 1, column_stride: leading })
    }

    pub fn vector(name: &'static str, start: u64, element: Element, length: usize, stride: i32) -> Self {
        Self { name, start, element, rows: length, columns: 1, row_stride: stride.into(), column_stride: 0 }
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    /// The one that starts so many elements on.
    pub fn shifted(self, elements: i64) -> Self {
        Self { start: self.start.wrapping_add_signed(elements.wrapping_mul(self.element.bytes() as i64)), ..self }
    }

    pub fn at(self, start: u64) -> Self {
        Self { start, ..self }
    }

    fn span(&self) -> Span {
        let bytes = |stride: i64| stride.unsigned_abs().saturating_mul(self.element.bytes());
        let column = Span::line(self.start, self.element.bytes()).repeated(self.rows as u64, bytes(self.row_stride));
        column.repeated(self.columns as u64, bytes(self.column_stride))
    }

    /// Where the emulator finds each element, column by column.
    fn addresses(&self) -> impl Iterator<Item = u64> {
        let bytes = self.element.bytes() as i64;
        let behind = |count: usize, stride: i64| (count as i64 - 1).max(0) * stride.min(0);
        let first = twin_of(self.start) as i64
            - bytes * (behind(self.rows, self.row_stride) + behind(self.columns, self.column_stride));
        (0..self.columns as i64).flat_map(move |column| {
            (0..self.rows as i64)
                .map(move |row| (first + bytes * (row * self.row_stride + column * self.column_stride)) as u64)
        })
    }
}

/// An alpha or a beta.
#[derive(Clone, Copy)]
pub enum Scalar {
    Value(f64),
    OnDevice(Matrix),
}

/// One call's access to device memory, while it runs.
pub struct Operands<'a> {
    turn: &'a Turn<'a>,
    device: Device,
    memory: lltm_executor::Memory,
    touched: Vec<(Span, Access)>,
    /// The floating-point operations of its products, and their precision.
    pub products: (f64, Precision),
}

impl<'a> Operands<'a> {
    pub fn new(turn: &'a Turn<'a>, device: Device) -> Self {
        Self {
            turn,
            device,
            memory: turn.scene.memory_of(device),
            touched: Vec::new(),
            products: (0.0, Precision::F32),
        }
    }

    /// An operand that is out of bounds is a fault of the device, as it may be on a card.
    fn check(&mut self, matrix: &Matrix, access: Access) -> Result<Span> {
        let span = matrix.span();
        if span.is_empty() {
            return Ok(span);
        }
        let end = span.end().unwrap_or(u64::MAX);
        let allocation = self.memory.overlapping(span.start..span.start.saturating_add(1)).first();
        let is_variable =
            || heap().containing(span.start).is_some_and(|block| block.kind == Kind::Variable && end <= block.end());
        let fits = allocation.map_or_else(is_variable, |found| end <= found.end());
        if fits && span.start.is_multiple_of(matrix.element.bytes()) {
            self.touched.push((span.clone(), access));
            return Ok(span);
        }
        let (byte, allocated) = describe_byte(span.start, allocation.map(|found| &**found), "");
        let (kind, trouble) = match allocation {
            Some(found) if end > found.end() => (
                FaultKind::IllegalAddress,
                format!("starts at {byte}, and ends {} bytes past the end", end - found.end()),
            ),
            Some(_) => (FaultKind::Misaligned, format!("starts at {byte}, which is misaligned")),
            None => (FaultKind::IllegalAddress, "is not in this device's memory, or has been freed".into()),
        };
        let cause =
            format!("{} of {} ({} by {}), which {trouble}", access.name(), matrix.name, matrix.rows, matrix.columns);
        journal::report(&self.turn.label.finding(kind, &cause, &allocated));
        self.device.fail(kind.into());
        Err(Status::LaunchFailed)
    }

    /// To be called before room is made for it, since a wrong size may be vast.
    pub fn check_result(&mut self, matrix: &Matrix) -> Result {
        let counted = self.touched.len();
        self.check(matrix, Access::Write).map(|_| self.touched.truncate(counted))
    }

    /// Column by column.
    pub fn load_as<T>(&mut self, matrix: &Matrix, convert: impl Fn(f64) -> T) -> Result<Vec<T>> {
        let span = self.check(matrix, Access::Read)?;
        self.turn.check_written(&span, &format!("{} has", matrix.name));
        let mut values = Vec::with_capacity(matrix.rows * matrix.columns);
        // SAFETY: the matrix is within an allocation.
        matrix.addresses().for_each(|address| values.push(convert(unsafe { matrix.element.read(address) })));
        Ok(values)
    }

    pub fn load(&mut self, matrix: &Matrix) -> Result<Vec<f64>> {
        self.load_as(matrix, |value| value)
    }

    pub fn store(&mut self, matrix: &Matrix, values: &[f64]) -> Result {
        let span = self.check(matrix, Access::Write)?;
        // SAFETY: the matrix is within an allocation.
        matrix.addresses().zip(values).for_each(|(address, &value)| unsafe { matrix.element.write(address, value) });
        self.turn.scene.mark_written(&span);
        Ok(())
    }

    pub fn scalar(&mut self, scalar: Scalar) -> Result<f64> {
        match scalar {
            Scalar::Value(value) => Ok(value),
            Scalar::OnDevice(matrix) => Ok(self.load(&matrix)?[0]),
        }
    }

    /// Adds a multiple of the matrix, which is not read if the factor is zero.
    pub fn add_scaled(&mut self, sums: &mut [f64], factor: Scalar, matrix: &Matrix) -> Result {
        let factor = self.scalar(factor)?;
        if factor != 0.0 {
            sums.iter_mut().zip(self.load(matrix)?).for_each(|(sum, value)| *sum += factor * value);
        }
        Ok(())
    }

    /// Checks the order of all the accesses, and adds the call to the profile.
    pub fn finish(self) {
        let (flops, precision) = self.products;
        let bytes = self.touched.iter().map(|(span, _)| span.width as f64 * span.row_count() as f64).sum();
        declared::estimate_library(&LibraryWork { name: self.turn.label.name.clone(), flops, precision, bytes });
        self.turn.touch(&self.touched);
    }
}
