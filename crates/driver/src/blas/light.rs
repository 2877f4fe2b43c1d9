//! cuBLASLt: descriptors, and the product with its epilogues.

use std::{collections::BTreeMap, sync::Mutex};

use super::{
    Context, invalid,
    matrix::{Element, Matrix, Operands, size},
    products::{Compute, multiply},
    unsupported,
};
use crate::{
    Handle, lock,
    pointers::{In, Out},
    status::{Result, Status},
};

/// The numbers of a product's attributes.
mod product {
    pub const COMPUTE_TYPE: u32 = 0;
    pub const SCALE_TYPE: u32 = 1;
    pub const POINTER_MODE: u32 = 2;
    pub const TRANSPOSE_A: u32 = 3;
    pub const TRANSPOSE_B: u32 = 4;
    pub const EPILOGUE: u32 = 7;
    pub const BIAS: u32 = 8;
    pub const BIAS_STRIDE: u32 = 10;
    pub const AUXILIARY: u32 = 11;
    pub const AUXILIARY_LEADING: u32 = 12;
    pub const AUXILIARY_STRIDE: u32 = 13;
    pub const AUXILIARY_TYPE: u32 = 22;
    pub const BIAS_TYPE: u32 = 26;
    /// The transposition of C, and the pointers for scaling 8-bit types.
    pub const LACKING: [u32; 9] = [5, 17, 18, 19, 20, 21, 23, 24, 36];
}

/// The numbers of a matrix's attributes.
mod layout {
    pub const TYPE: u32 = 0;
    pub const ORDER: u32 = 1;
    pub const ROWS: u32 = 2;
    pub const COLUMNS: u32 = 3;
    pub const LEADING: u32 = 4;
    pub const BATCH_COUNT: u32 = 5;
    pub const BATCH_STRIDE: u32 = 6;
    pub const BATCH_MODE: u32 = 8;
}

/// The bits of a `cublasLtEpilogue_t`.
mod epilogue {
    pub const NONE: u64 = 1;
    pub const RELU: u64 = 2;
    pub const BIAS: u64 = 4;
    pub const RELU_GRADIENT: u64 = 8;
    pub const BIAS_GRADIENT: u64 = 16;
    pub const GELU: u64 = 32;
    pub const GELU_GRADIENT: u64 = 64;
    pub const AUXILIARY: u64 = 128;
    pub const BIAS_GRADIENT_OF_A: u64 = 256;
    pub const BIAS_GRADIENT_OF_B: u64 = 512;
}

/// A descriptor of any kind: the attributes that have been set.
#[derive(Clone, Default)]
struct Descriptor(BTreeMap<u32, u64>);

/// By handle, or by the address of one that the caller keeps.
static DESCRIPTORS: Mutex<BTreeMap<Handle, Descriptor>> = Mutex::new(BTreeMap::new());

impl Descriptor {
    fn of(handle: Handle) -> Result<Self> {
        lock(&DESCRIPTORS).get(&handle).cloned().ok_or_else(|| invalid("a descriptor has not been created"))
    }

    fn for_product(compute: u32, scale: u32) -> Self {
        Self(
            [
                (product::COMPUTE_TYPE, compute.into()),
                (product::SCALE_TYPE, scale.into()),
                (product::EPILOGUE, epilogue::NONE),
            ]
            .into(),
        )
    }

    fn for_layout(data_type: u32, rows: u64, columns: u64, leading: u64) -> Self {
        let shape = [(layout::ROWS, rows), (layout::COLUMNS, columns), (layout::LEADING, leading)];
        Self(shape.into_iter().chain([(layout::TYPE, data_type.into()), (layout::BATCH_COUNT, 1)]).collect())
    }

    fn keep_at(self, handle: Handle) -> Result {
        lock(&DESCRIPTORS).insert(handle, self);
        Ok(())
    }

    fn keep(self, handle: &Out<Handle>) -> Result {
        let new = Handle::new();
        handle.set(new).and_then(|()| self.keep_at(new))
    }

    fn get(&self, number: u32) -> u64 {
        self.0.get(&number).copied().unwrap_or(0)
    }

    /// The type in an attribute, whose default is -1.
    fn element_or(&self, number: u32, default: Element) -> Result<Element> {
        self.0
            .get(&number)
            .filter(|&&given| given as i32 >= 0)
            .map_or(Ok(default), |&given| Element::numbered(given as u32))
    }

    fn matrix(&self, name: &'static str, start: u64, operation: u64) -> Result<Batched> {
        let element = Element::numbered(self.get(layout::TYPE) as u32)?;
        let [rows, columns] = [size("rows", self.get(layout::ROWS))?, size("cols", self.get(layout::COLUMNS))?];
        let stored = |shape| Matrix::new(name, start, element, shape, self.get(layout::LEADING) as i64);
        let matrix = match (self.get(layout::ORDER), self.get(layout::BATCH_MODE)) {
            (0, 0) => stored([rows, columns])?,
            (1, 0) => stored([columns, rows])?.transposed(),
            _ => return Err(unsupported("a tiled order, or an array of addresses")),
        };
        let first = if operation == 0 { matrix } else { matrix.transposed() };
        Ok(Batched { first, stride: self.get(layout::BATCH_STRIDE) as i64 })
    }
}

#[derive(Clone, Copy)]
struct Batched {
    first: Matrix,
    stride: i64,
}

impl Batched {
    fn member(self, index: usize) -> Matrix {
        self.first.shifted(self.stride.wrapping_mul(index as i64))
    }
}

const GELU_CUBIC: f64 = 0.044715;
const ROOT_OF_TWO_OVER_PI: f64 = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::FRAC_1_SQRT_2;

/// The tanh form, which is cuBLASLt's.
fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + (ROOT_OF_TWO_OVER_PI * (x + GELU_CUBIC * x.powi(3))).tanh())
}

fn gelu_slope(x: f64) -> f64 {
    let tanh = (ROOT_OF_TWO_OVER_PI * (x + GELU_CUBIC * x.powi(3))).tanh();
    0.5 * (1.0 + tanh) + 0.5 * x * (1.0 - tanh * tanh) * ROOT_OF_TWO_OVER_PI * (1.0 + 3.0 * GELU_CUBIC * x * x)
}

/// The values are column by column.
fn row_sums(values: &[f64], rows: usize) -> Vec<f64> {
    (0..rows).map(|row| values.iter().skip(row).step_by(rows).sum()).collect()
}

struct Epilogue {
    bits: u64,
    bias: Batched,
    /// For ReLU, each byte has the signs of eight rows.
    auxiliary: Batched,
}

impl Epilogue {
    fn new(description: &Descriptor, d: Matrix) -> Result<Self> {
        let bits = description.get(product::EPILOGUE);
        let bias_element = description
            .element_or(product::BIAS_TYPE, if d.element == Element::I8 { Element::F32 } else { d.element })?;
        let bias_length = if bits & epilogue::BIAS_GRADIENT_OF_B == 0 { d.rows } else { d.columns };
        let bias = Matrix::vector("the bias", description.get(product::BIAS), bias_element, bias_length, 1);
        let is_mask = bits & (epilogue::RELU | epilogue::RELU_GRADIENT) != 0;
        let element = if is_mask { Element::U8 } else { description.element_or(product::AUXILIARY_TYPE, d.element)? };
        let per_element = if is_mask { 8 } else { 1 };
        let in_elements = |number| description.get(number) as i64 / per_element as i64;
        let start = description.get(product::AUXILIARY);
        let auxiliary = match bits & epilogue::AUXILIARY {
            0 => d,
            _ => Matrix::new(
                "the auxiliary matrix",
                start,
                element,
                [d.rows.div_ceil(per_element), d.columns],
                in_elements(product::AUXILIARY_LEADING),
            )?,
        };
        Ok(Self {
            bits,
            bias: Batched { first: bias, stride: description.get(product::BIAS_STRIDE) as i64 },
            auxiliary: Batched { first: auxiliary, stride: in_elements(product::AUXILIARY_STRIDE) },
        })
    }

    fn apply(&self, operands: &mut Operands, index: usize, [a, b]: [&Matrix; 2], sums: &mut [f64]) -> Result {
        let has = |bit| self.bits & bit != 0;
        let rows = a.rows.max(1);
        let bias = self.bias.member(index);
        let auxiliary = self.auxiliary.member(index);
        if has(epilogue::BIAS) {
            sums.iter_mut().zip(operands.load(&bias)?.iter().cycle()).for_each(|(sum, bias)| *sum += bias);
        }
        if has(epilogue::RELU) {
            if has(epilogue::AUXILIARY) {
                let mask = |eight: &[f64]| eight.iter().rev().fold(0.0, |byte, &sum| 2.0 * byte + f64::from(sum > 0.0));
                operands.store(
                    &auxiliary,
                    &Vec::from_iter(sums.chunks(rows).flat_map(|column| column.chunks(8)).map(mask)),
                )?;
            }
            sums.iter_mut().for_each(|sum| *sum = sum.max(0.0));
        } else if has(epilogue::GELU) {
            if has(epilogue::AUXILIARY) {
                operands.store(&auxiliary, sums)?;
            }
            sums.iter_mut().for_each(|sum| *sum = gelu(*sum));
        } else if has(epilogue::RELU_GRADIENT) {
            let masks = operands.load_as(&auxiliary, |byte| byte as u8)?;
            for (eight, mask) in sums.chunks_mut(rows).flat_map(|column| column.chunks_mut(8)).zip(masks) {
                eight.iter_mut().enumerate().filter(|(bit, _)| mask >> bit & 1 == 0).for_each(|(_, sum)| *sum = 0.0);
            }
        } else if has(epilogue::GELU_GRADIENT) {
            sums.iter_mut().zip(operands.load_as(&auxiliary, gelu_slope)?).for_each(|(sum, slope)| *sum *= slope);
        }
        let gradient = if has(epilogue::BIAS_GRADIENT) {
            row_sums(sums, a.rows)
        } else if has(epilogue::BIAS_GRADIENT_OF_A) {
            row_sums(&operands.load(a)?, a.rows)
        } else if has(epilogue::BIAS_GRADIENT_OF_B) {
            row_sums(&operands.load(&b.transposed())?, b.columns)
        } else {
            return Ok(());
        };
        operands.store(&bias, &gradient)
    }
}

/// Each operand is an address and its layout: A, B, C and D.
fn multiply_batch(description: Handle, scalars: [u64; 2], given: [(u64, Handle); 4], stream: Handle) -> Result {
    let description = Descriptor::of(description)?;
    let pointer_mode = description.get(product::POINTER_MODE);
    if let Some(number) = product::LACKING.into_iter().find(|&number| description.get(number) != 0) {
        return Err(unsupported(&format!("attribute {number} of its descriptor")));
    } else if pointer_mode > 1 {
        return Err(unsupported("a vector of scales"));
    }
    let context = Context { stream, math_mode: 0, has_device_scalars: pointer_mode == 1 };
    let precision = Compute::numbered(description.get(product::COMPUTE_TYPE) as u32, 0)?.precision;
    let scale = Element::numbered(description.get(product::SCALE_TYPE) as u32)?;
    let alpha = context.scalar("alpha", scalars[0], scale)?;
    let beta = context.scalar("beta", scalars[1], scale)?;
    let matrix = |name, (start, layout), operation| Descriptor::of(layout)?.matrix(name, start, operation);
    let a = matrix("A", given[0], description.get(product::TRANSPOSE_A))?;
    let b = matrix("B", given[1], description.get(product::TRANSPOSE_B))?;
    let c = matrix("C", given[2], 0)?;
    let d = matrix("D", given[3], 0)?;
    let count = size("the batch count", Descriptor::of(given[3].1)?.get(layout::BATCH_COUNT))?;
    let [a_shape, b_shape, c_shape, d_shape] = [a, b, c, d].map(|batch| [batch.first.rows, batch.first.columns]);
    if a_shape[1] != b_shape[0] || d_shape != [a_shape[0], b_shape[1]] || c_shape != d_shape {
        return Err(invalid(&format!("A is {a_shape:?}, B is {b_shape:?}, C is {c_shape:?} and D is {d_shape:?}")));
    }
    let epilogue = Epilogue::new(&description, d.first)?;
    context.submit(&given.map(|(start, _)| start), move |operands| {
        let alpha = operands.scalar(alpha)?;
        (0..count).try_for_each(|index| {
            let [a, b, c, d] = [a, b, c, d].map(|batch| batch.member(index));
            operands.check_result(&d)?;
            let mut sums = multiply(operands, precision, alpha, &a, &b)?;
            operands.add_scaled(&mut sums, beta, &c)?;
            epilogue.apply(operands, index, [&a, &b], &mut sums)?;
            operands.store(&d, &sums)
        })
    })
}

/// `cublasLtMatmulHeuristicResult_t`. All zeros is an algorithm that works, and needs no workspace.
type Heuristic = [u64; 12];

export! {
    fn cublasLtMatmulDescCreate(handle: Out<Handle>, compute: u32, scale: u32) {
        Descriptor::for_product(compute, scale).keep(&handle)
    }

    fn cublasLtMatmulDescInit_internal(handle: Handle, _bytes: usize, compute: u32, scale: u32) {
        Descriptor::for_product(compute, scale).keep_at(handle)
    }

    fn cublasLtMatrixLayoutCreate(handle: Out<Handle>, data_type: u32, rows: u64, columns: u64, leading: u64) {
        Descriptor::for_layout(data_type, rows, columns, leading).keep(&handle)
    }

    fn cublasLtMatrixLayoutInit_internal(
        handle: Handle, _bytes: usize, data_type: u32, rows: u64, columns: u64, leading: u64,
    ) {
        Descriptor::for_layout(data_type, rows, columns, leading).keep_at(handle)
    }

    fn cublasLtMatmulPreferenceCreate(handle: Out<Handle>) { Descriptor::default().keep(&handle) }
    fn cublasLtMatmulPreferenceInit_internal(handle: Handle) { Descriptor::default().keep_at(handle) }

    fn cublasLtMatmulDescDestroy | cublasLtMatrixLayoutDestroy | cublasLtMatmulPreferenceDestroy(handle: Handle) {
        lock(&DESCRIPTORS).remove(&handle);
        Ok(())
    }

    fn cublasLtMatmulDescSetAttribute | cublasLtMatrixLayoutSetAttribute | cublasLtMatmulPreferenceSetAttribute(
        handle: Handle, number: u32, value: In<u8>, bytes: usize,
    ) {
        let mut word = [0; 8];
        word.get_mut(..bytes).ok_or(Status::InvalidValue)?.copy_from_slice(value.slice(bytes)?);
        lock(&DESCRIPTORS).get_mut(&handle).ok_or(Status::InvalidValue)?.0.insert(number, u64::from_le_bytes(word));
        Ok(())
    }

    fn cublasLtMatmulDescGetAttribute | cublasLtMatrixLayoutGetAttribute | cublasLtMatmulPreferenceGetAttribute(
        handle: Handle, number: u32, value: Out<u8>, bytes: usize, written: Out<usize>,
    ) {
        let word = Descriptor::of(handle)?.get(number).to_le_bytes();
        written.set_if_wanted(bytes.min(word.len()));
        // SAFETY: the caller gave room for so many bytes.
        word.into_iter().take(bytes).enumerate().try_for_each(|(index, byte)| unsafe { value.element(index) }.set(byte))
    }

    fn cublasLtMatmulAlgoGetHeuristic(
        handle: Handle, description: Handle, _a: Handle, _b: Handle, _c: Handle, _d: Handle, _preference: Handle,
        wanted: i32, results: Out<Heuristic>, found: Out<i32>,
    ) {
        Context::of(handle).and(Descriptor::of(description))?;
        if wanted < 1 {
            return Err(invalid("no algorithm is asked for"));
        }
        results.set(Heuristic::default()).and(found.set(1))
    }

    fn cublasLtMatmul(
        handle: Handle, description: Handle, alpha: u64, a: u64, a_layout: Handle, b: u64, b_layout: Handle,
        beta: u64, c: u64, c_layout: Handle, d: u64, d_layout: Handle,
        _algorithm: usize, _workspace: u64, _workspace_bytes: usize, stream: Handle,
    ) {
        Context::of(handle)?;
        multiply_batch(description, [alpha, beta], [(a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout)], stream)
    }
}
