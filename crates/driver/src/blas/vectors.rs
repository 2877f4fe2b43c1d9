//! The common calls of levels 1 and 2.

use lltm_protocol::control::Precision;

use super::{
    Context, invalid,
    matrix::{Element, Matrix, Operands, size},
    named_element,
    products::{Given, multiply},
};
use crate::{Handle, export::current_call, heap::heap, queue, status::Result};

/// A length below one means an empty vector.
fn vector(name: &'static str, start: u64, length: i32, stride: i32) -> Matrix {
    Matrix::vector(name, start, named_element(), length.max(0) as usize, stride)
}

/// For the calls that do nothing with a stride below one.
fn forward_vector(start: u64, length: i32, stride: i32) -> Matrix {
    vector("x", start, if stride > 0 { length } else { 0 }, stride)
}

fn strided_vector(name: &'static str, start: u64, length: usize, stride: i32) -> Result<Matrix> {
    if stride == 0 {
        return Err(invalid(&format!("the increment of {name} is 0")));
    }
    Ok(vector(name, start, length as i32, stride))
}

/// Stores what `reduce` gives. If the result is the host's, the call waits for it.
fn reduce_into(
    handle: Handle,
    result: Matrix,
    pointers: &[u64],
    reduce: impl Fn(&mut Operands) -> Result<f64> + Send + Sync + 'static,
) -> Result {
    let context = Context::of(handle)?;
    if result.start == 0 {
        return Err(invalid("the result's address is null"));
    }
    let is_in_block = context.has_device_scalars || heap().containing(result.start).is_some();
    context.submit(pointers, move |operands| {
        let value = reduce(operands)?;
        if is_in_block {
            return operands.store(&result, &[value]);
        }
        // SAFETY: the caller vouches for it, and is waiting.
        unsafe { result.element.write(result.start, value) };
        Ok(())
    })?;
    if context.has_device_scalars { Ok(()) } else { queue::synchronise(queue::resolve(context.stream)?) }
}

export! {
    fn cublasSaxpy_v2 | cublasDaxpy_v2(handle: Handle, n: i32, alpha: u64, x: u64, incx: i32, y: u64, incy: i32) {
        let context = Context::of(handle)?;
        let [x, y] = [vector("x", x, n, incx), vector("y", y, n, incy)];
        let alpha = context.scalar("alpha", alpha, x.element)?;
        context.submit(&[x.start, y.start], move |operands| {
            let mut sums = operands.load(&y)?;
            operands.add_scaled(&mut sums, alpha, &x)?;
            operands.store(&y, &sums)
        })
    }

    fn cublasSscal_v2 | cublasDscal_v2(handle: Handle, n: i32, alpha: u64, x: u64, incx: i32) {
        let context = Context::of(handle)?;
        let x = forward_vector(x, n, incx);
        let alpha = context.scalar("alpha", alpha, x.element)?;
        context.submit(&[x.start], move |operands| {
            let alpha = operands.scalar(alpha)?;
            let scaled = operands.load_as(&x, |value| alpha * value)?;
            operands.store(&x, &scaled)
        })
    }

    fn cublasScopy_v2 | cublasDcopy_v2(handle: Handle, n: i32, x: u64, incx: i32, y: u64, incy: i32) {
        let [x, y] = [vector("x", x, n, incx), vector("y", y, n, incy)];
        Context::of(handle)?.submit(&[x.start, y.start], move |operands| {
            let values = operands.load(&x)?;
            operands.store(&y, &values)
        })
    }

    fn cublasSswap_v2 | cublasDswap_v2(handle: Handle, n: i32, x: u64, incx: i32, y: u64, incy: i32) {
        let [x, y] = [vector("x", x, n, incx), vector("y", y, n, incy)];
        Context::of(handle)?.submit(&[x.start, y.start], move |operands| {
            let [from_x, from_y] = [operands.load(&x)?, operands.load(&y)?];
            operands.store(&x, &from_y)?;
            operands.store(&y, &from_x)
        })
    }

    fn cublasSdot_v2 | cublasDdot_v2(handle: Handle, n: i32, x: u64, incx: i32, y: u64, incy: i32, result: u64) {
        let [x, y] = [vector("x", x, n, incx), vector("y", y, n, incy)];
        reduce_into(handle, vector("the result", result, 1, 1), &[x.start, y.start], move |operands| {
            Ok(operands.load(&x)?.iter().zip(operands.load(&y)?).fold(0.0, |sum, (x, y)| sum + x * y))
        })
    }

    fn cublasSnrm2_v2 | cublasDnrm2_v2(handle: Handle, n: i32, x: u64, incx: i32, result: u64) {
        let x = forward_vector(x, n, incx);
        reduce_into(handle, vector("the result", result, 1, 1), &[x.start], move |operands| {
            Ok(operands.load(&x)?.into_iter().fold(0.0, f64::hypot))
        })
    }

    fn cublasSasum_v2 | cublasDasum_v2(handle: Handle, n: i32, x: u64, incx: i32, result: u64) {
        let x = forward_vector(x, n, incx);
        reduce_into(handle, vector("the result", result, 1, 1), &[x.start], move |operands| {
            Ok(operands.load(&x)?.iter().fold(0.0, |sum, x| sum + x.abs()))
        })
    }

    // The first index of the greatest or least magnitude, from 1.
    fn cublasIsamax_v2 | cublasIdamax_v2 | cublasIsamin_v2 | cublasIdamin_v2(
        handle: Handle, n: i32, x: u64, incx: i32, result: u64,
    ) {
        let x = forward_vector(x, n, incx);
        let sign = if current_call().contains("amax") { -1.0 } else { 1.0 };
        reduce_into(handle, Matrix::vector("the result", result, Element::I32, 1, 1), &[x.start], move |operands| {
            let keys = operands.load_as(&x, |value| sign * value.abs())?;
            let first = keys.iter().enumerate().min_by(|first, second| first.1.total_cmp(second.1));
            Ok(first.map_or(0.0, |(index, _)| index as f64 + 1.0))
        })
    }

    fn cublasSgemv_v2 | cublasDgemv_v2(
        handle: Handle, trans: u32, m: i32, n: i32,
        alpha: u64, a: u64, lda: i32, x: u64, incx: i32, beta: u64, y: u64, incy: i32,
    ) {
        let context = Context::of(handle)?;
        let [m, n] = [size("m", m)?, size("n", n)?];
        let a = Given::named(a, lda).shaped("A", trans, if trans == 0 { [m, n] } else { [n, m] })?;
        let x = strided_vector("x", x, a.columns, incx)?;
        let y = strided_vector("y", y, a.rows, incy)?;
        let alpha = context.scalar("alpha", alpha, a.element)?;
        let beta = context.scalar("beta", beta, a.element)?;
        let precision = if a.element == Element::F64 { Precision::F64 } else { Precision::F32 };
        if m == 0 || n == 0 {
            return Ok(());
        }
        context.submit(&[a.start, x.start, y.start], move |operands| {
            let alpha = operands.scalar(alpha)?;
            operands.check_result(&y)?;
            let mut sums = multiply(operands, precision, alpha, &a, &x)?;
            operands.add_scaled(&mut sums, beta, &y)?;
            operands.store(&y, &sums)
        })
    }

    fn cublasSger_v2 | cublasDger_v2(
        handle: Handle, m: i32, n: i32, alpha: u64, x: u64, incx: i32, y: u64, incy: i32, a: u64, lda: i32,
    ) {
        let context = Context::of(handle)?;
        let a = Given::named(a, lda).shaped("A", 0, [size("m", m)?, size("n", n)?])?;
        let x = strided_vector("x", x, a.rows, incx)?;
        let y = strided_vector("y", y, a.columns, incy)?.transposed();
        let alpha = context.scalar("alpha", alpha, a.element)?;
        context.submit(&[a.start, x.start, y.start], move |operands| {
            let alpha = operands.scalar(alpha)?;
            let mut sums = operands.load(&a)?;
            let products = multiply(operands, Precision::F64, alpha, &x, &y)?;
            sums.iter_mut().zip(products).for_each(|(sum, product)| *sum += product);
            operands.store(&a, &sums)
        })
    }
}
