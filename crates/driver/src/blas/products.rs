//! Matrix products.

use half::{bf16, f16};
use lltm_protocol::control::Precision;

use super::{
    Context, invalid,
    matrix::{Element, Matrix, Operands, size},
    named_element, unsupported,
};
use crate::{Handle, declared, status::Result};

/// To the nearest, with ties away from zero, as `cvt.rna.tf32` does.
fn to_tf32(value: f32) -> f32 {
    const DROPPED: u32 = (1 << 13) - 1;
    if value.is_finite() { f32::from_bits((value.to_bits() + DROPPED.div_ceil(2)) & !DROPPED) } else { value }
}

/// A `cublasComputeType_t`, or the `cudaDataType` that older code gives in its place.
#[derive(Clone, Copy)]
pub struct Compute {
    /// Sums are kept in single precision, or else in double, which holds those of integers exactly too.
    pub precision: Precision,
    /// The type of alpha and beta.
    pub scale: Element,
}

impl Compute {
    pub fn numbered(number: u32, math_mode: u32) -> Result<Self> {
        const TF32_MODE: u32 = 3;
        let (precision, scale) = match number {
            0 | 68 if math_mode & 0xf == TF32_MODE => (Precision::Tf32, Element::F32),
            0 | 68 | 69 | 78 => (Precision::F32, Element::F32),
            2 | 64 | 65 => (Precision::F32, Element::F16),
            74 => (Precision::F16, Element::F32),
            75 => (Precision::Bf16, Element::F32),
            77 => (Precision::Tf32, Element::F32),
            1 | 70 | 71 | 79 => (Precision::F64, Element::F64),
            10 | 72 | 73 => (Precision::F64, Element::I32),
            _ => return Err(unsupported(&format!("compute type {number}"))),
        };
        let has_tf32 = declared::card().architecture >= 80
            && std::env::var_os("NVIDIA_TF32_OVERRIDE").is_none_or(|value| value != "0");
        Ok(Self {
            precision: if precision == Precision::Tf32 && !has_tf32 { Precision::F32 } else { precision },
            scale,
        })
    }

    /// For the calls whose names give their type.
    fn named(context: Context) -> Result<Self> {
        let number = match named_element() {
            Element::F64 => 70,
            Element::F16 => 64,
            _ => 68,
        };
        Self::numbered(number, context.math_mode)
    }
}

/// Gives `alpha * a * b`, column by column. With an alpha of zero, neither is read.
pub fn multiply(operands: &mut Operands, precision: Precision, alpha: f64, a: &Matrix, b: &Matrix) -> Result<Vec<f64>> {
    let [m, k, n] = [a.rows, a.columns, b.columns];
    let [rows, inner] = [m as isize, k as isize];
    let factors = match a.element {
        Element::F32 | Element::F64 | Element::I32 | Element::Pointer => precision,
        Element::F16 | Element::I8 | Element::U8 => Precision::F16,
        Element::Bf16 => Precision::Bf16,
    };
    operands.products = (operands.products.0 + 2.0 * m as f64 * n as f64 * k as f64, factors);
    if alpha == 0.0 || m == 0 || n == 0 || k == 0 {
        return Ok(vec![0.0; m * n]);
    } else if precision == Precision::F64 {
        let [a, b] = [operands.load(a)?, operands.load(b)?];
        let mut c = vec![0.0; m * n];
        // SAFETY: each has the size that its strides say.
        unsafe {
            matrixmultiply::dgemm(
                m,
                k,
                n,
                alpha,
                a.as_ptr(),
                1,
                rows,
                b.as_ptr(),
                1,
                inner,
                0.0,
                c.as_mut_ptr(),
                1,
                rows,
            )
        };
        return Ok(c);
    }
    let rounding = if a.element == Element::F32 { precision } else { Precision::F32 };
    let round = |value: f64| match rounding {
        Precision::Tf32 => to_tf32(value as f32),
        Precision::F16 => f16::from_f32(value as f32).into(),
        Precision::Bf16 => bf16::from_f32(value as f32).into(),
        Precision::F32 | Precision::F64 => value as f32,
    };
    let [a, b] = [operands.load_as(a, round)?, operands.load_as(b, round)?];
    let mut c = vec![0.0; m * n];
    // SAFETY: as above.
    unsafe {
        matrixmultiply::sgemm(m, k, n, 1.0, a.as_ptr(), 1, rows, b.as_ptr(), 1, inner, 0.0, c.as_mut_ptr(), 1, rows)
    };
    Ok(c.into_iter().map(|sum| alpha * f64::from(sum)).collect())
}

/// An operand as a call gives it.
#[derive(Clone, Copy)]
pub struct Given {
    pub start: u64,
    pub element: Element,
    pub leading: i32,
}

impl Given {
    pub fn named(start: u64, leading: i32) -> Self {
        Self { start, element: named_element(), leading }
    }

    fn typed(start: u64, data_type: u32, leading: i32) -> Result<Self> {
        Ok(Self { start, element: Element::numbered(data_type)?, leading })
    }

    /// With this shape once the `cublasOperation_t` has been applied.
    pub fn shaped(self, name: &'static str, operation: u32, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        let stored = |shape| Matrix::new(name, self.start, self.element, shape, self.leading.into());
        match operation {
            0 => stored([rows, columns]),
            1 | 2 => stored([columns, rows]).map(Matrix::transposed),
            _ => Err(invalid(&format!("the operation on {name} is {operation}"))),
        }
    }
}

#[derive(Clone, Copy)]
enum Batch {
    /// The elements between one matrix and the next, for each operand.
    Strided([i64; 3]),
    /// Each operand is an array of addresses.
    Listed,
}

struct Product {
    operations: [u32; 2],
    /// m, n and k.
    sizes: [i32; 3],
    /// Of alpha and beta.
    scalars: [u64; 2],
    operands: [Given; 3],
    /// None for a call whose name gives its type.
    compute: Option<u32>,
}

impl Product {
    fn run(self, handle: Handle) -> Result {
        self.run_batch(handle, Batch::Strided([0; 3]), 1)
    }

    fn run_batch(self, handle: Handle, batch: Batch, count: i32) -> Result {
        let context = Context::of(handle)?;
        let compute = self
            .compute
            .map_or_else(|| Compute::named(context), |number| Compute::numbered(number, context.math_mode))?;
        let [m, n, k] = [size("m", self.sizes[0])?, size("n", self.sizes[1])?, size("k", self.sizes[2])?];
        let count = size("batchCount", count)?;
        let [a, b, c] = self.operands;
        let matrices = [
            a.shaped("A", self.operations[0], [m, k])?,
            b.shaped("B", self.operations[1], [k, n])?,
            c.shaped("C", 0, [m, n])?,
        ];
        let alpha = context.scalar("alpha", self.scalars[0], compute.scale)?;
        let beta = context.scalar("beta", self.scalars[1], compute.scale)?;
        context.submit(&matrices.map(|matrix| matrix.start), move |operands| {
            let alpha = operands.scalar(alpha)?;
            let mut members = |operand: usize| -> Result<Vec<Matrix>> {
                let matrix: Matrix = matrices[operand];
                let Batch::Strided(strides) = batch else {
                    let list = Matrix::vector("the array of addresses", matrix.start, Element::Pointer, count, 1);
                    return operands.load_as(&list, |start| matrix.at(start as u64));
                };
                Ok((0..count as i64).map(|index| matrix.shifted(index.wrapping_mul(strides[operand]))).collect())
            };
            let [a, b, c] = [members(0)?, members(1)?, members(2)?];
            a.iter().zip(&b).zip(&c).try_for_each(|((a, b), c)| {
                operands.check_result(c)?;
                let mut sums = multiply(operands, compute.precision, alpha, a, b)?;
                operands.add_scaled(&mut sums, beta, c)?;
                operands.store(c, &sums)
            })
        })
    }
}

export! {
    fn cublasSgemm_v2 | cublasDgemm_v2 | cublasHgemm(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32,
        alpha: u64, a: u64, lda: i32, b: u64, ldb: i32, beta: u64, c: u64, ldc: i32,
    ) {
        let operands = [Given::named(a, lda), Given::named(b, ldb), Given::named(c, ldc)];
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute: None }
            .run(handle)
    }

    fn cublasSgemmBatched | cublasDgemmBatched | cublasHgemmBatched(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32,
        alpha: u64, a: u64, lda: i32, b: u64, ldb: i32, beta: u64, c: u64, ldc: i32, count: i32,
    ) {
        let operands = [Given::named(a, lda), Given::named(b, ldb), Given::named(c, ldc)];
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute: None }
            .run_batch(handle, Batch::Listed, count)
    }

    fn cublasSgemmStridedBatched | cublasDgemmStridedBatched | cublasHgemmStridedBatched(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32, alpha: u64, a: u64, lda: i32, a_stride: i64,
        b: u64, ldb: i32, b_stride: i64, beta: u64, c: u64, ldc: i32, c_stride: i64, count: i32,
    ) {
        let operands = [Given::named(a, lda), Given::named(b, ldb), Given::named(c, ldc)];
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute: None }
            .run_batch(handle, Batch::Strided([a_stride, b_stride, c_stride]), count)
    }

    fn cublasSgemmEx(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32, alpha: u64, a: u64, a_type: u32, lda: i32,
        b: u64, b_type: u32, ldb: i32, beta: u64, c: u64, c_type: u32, ldc: i32,
    ) {
        let operands = [Given::typed(a, a_type, lda)?, Given::typed(b, b_type, ldb)?, Given::typed(c, c_type, ldc)?];
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute: None }
            .run(handle)
    }

    fn cublasGemmEx(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32, alpha: u64, a: u64, a_type: u32, lda: i32,
        b: u64, b_type: u32, ldb: i32, beta: u64, c: u64, c_type: u32, ldc: i32, compute: u32,
    ) {
        let operands = [Given::typed(a, a_type, lda)?, Given::typed(b, b_type, ldb)?, Given::typed(c, c_type, ldc)?];
        let compute = Some(compute);
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute }
            .run(handle)
    }

    fn cublasGemmBatchedEx(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32, alpha: u64, a: u64, a_type: u32, lda: i32,
        b: u64, b_type: u32, ldb: i32, beta: u64, c: u64, c_type: u32, ldc: i32, count: i32, compute: u32,
    ) {
        let operands = [Given::typed(a, a_type, lda)?, Given::typed(b, b_type, ldb)?, Given::typed(c, c_type, ldc)?];
        let compute = Some(compute);
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute }
            .run_batch(handle, Batch::Listed, count)
    }

    fn cublasGemmStridedBatchedEx(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32, k: i32, alpha: u64,
        a: u64, a_type: u32, lda: i32, a_stride: i64, b: u64, b_type: u32, ldb: i32, b_stride: i64,
        beta: u64, c: u64, c_type: u32, ldc: i32, c_stride: i64, count: i32, compute: u32,
    ) {
        let operands = [Given::typed(a, a_type, lda)?, Given::typed(b, b_type, ldb)?, Given::typed(c, c_type, ldc)?];
        let compute = Some(compute);
        Product { operations: [transa, transb], sizes: [m, n, k], scalars: [alpha, beta], operands, compute }
            .run_batch(handle, Batch::Strided([a_stride, b_stride, c_stride]), count)
    }

    fn cublasSgeam | cublasDgeam(
        handle: Handle, transa: u32, transb: u32, m: i32, n: i32,
        alpha: u64, a: u64, lda: i32, beta: u64, b: u64, ldb: i32, c: u64, ldc: i32,
    ) {
        let context = Context::of(handle)?;
        let shape = [size("m", m)?, size("n", n)?];
        let a = Given::named(a, lda).shaped("A", transa, shape)?;
        let b = Given::named(b, ldb).shaped("B", transb, shape)?;
        let c = Given::named(c, ldc).shaped("C", 0, shape)?;
        let alpha = context.scalar("alpha", alpha, c.element)?;
        let beta = context.scalar("beta", beta, c.element)?;
        context.submit(&[a.start, b.start, c.start], move |operands| {
            operands.check_result(&c)?;
            let mut sums = vec![0.0; c.rows * c.columns];
            operands.add_scaled(&mut sums, alpha, &a)?;
            operands.add_scaled(&mut sums, beta, &b)?;
            operands.store(&c, &sums)
        })
    }
}
