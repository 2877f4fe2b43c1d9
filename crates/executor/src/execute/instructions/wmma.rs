//! `wmma`. Its fragments' layout is not specified. Accumulators have the one that cards use, since programs rely on
//! it, and each lane holds a run of a factor.

use super::{
    collective::whole_warp,
    fragment::{Fragment, Operands, Role, tiled},
    mma::{Transfer, are_compatible},
};
use crate::{
    FaultKind,
    checks::Access,
    execute::{
        decoder::{Decoded, Decoder},
        program::Action,
        rounding::Format,
        tensor_core::{Element, Shape},
    },
    ptx::Type,
};

/// Lines of a matrix are moved in pieces of this size, unless they are shorter.
const PIECE_BYTES: usize = 16;
const MOST_PIECES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Matrix {
    A,
    B,
    Accumulator,
}

impl Matrix {
    /// Rows and columns.
    fn sizes(self, Shape { m, n, k }: Shape) -> (usize, usize) {
        match self {
            Self::A => (m, k),
            Self::B => (k, n),
            Self::Accumulator => (m, n),
        }
    }

    /// Its places are in row order, or else in column order.
    fn fragment(
        self,
        decoder: &mut Decoder,
        role: Role,
        shape: Shape,
        element: Element,
        is_by_rows: bool,
    ) -> Decoded<Fragment> {
        let Shape { m, n, k } = shape;
        let (rows, columns) = self.sizes(shape);
        let is_sum = self == Self::Accumulator;
        let is_known = match ((m, n, k), element) {
            ((16, 16, 16) | (32, 8, 16) | (8, 32, 16), Element::Float(format)) => {
                format == Format::F16 || format == if is_sum { Format::F32 } else { Format::Bf16 }
            }
            ((16, 16, 16) | (32, 8, 16) | (8, 32, 16), Element::Integer(kind)) => {
                kind.bits() == if is_sum { 32 } else { 8 }
            }
            ((8, 8, 32), Element::Integer(kind)) => kind.bits() == if is_sum { 32 } else { 4 },
            ((16, 16, 8), Element::Float(format)) => format == if is_sum { Format::F32 } else { Format::Tf32 },
            ((8, 8, 4), Element::Float(format)) => format == Format::F64,
            _ => false,
        };
        if !is_known {
            return Err(decoder.unsupported());
        }
        // A factor in f16 always has 16 elements a lane, so some are held twice or more.
        let distinct = rows * columns / 32;
        let elements = if element == Element::Float(Format::F16) && !is_sum { 16 } else { distinct };
        Fragment::decode(decoder, role, element, elements, |lane, element| {
            let place = lane * distinct + element % distinct;
            let (row, column) = if is_sum { tiled(rows, 2, lane, element) } else { (place / columns, place % columns) };
            if is_by_rows { row * columns + column } else { column * rows + row }
        })
    }
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let shape = decoder.required(Shape::named)?;
    match decoder.one_of(&["load", "store", "mma"]) {
        Some("mma") => multiply(decoder, shape),
        Some(direction) => transfer(decoder, shape, direction == "load"),
        None => Err(decoder.unsupported()),
    }
}

fn multiply(decoder: &mut Decoder, shape: Shape) -> Decoded<Action> {
    const HALF: Element = Element::Float(Format::F16);
    decoder.ignore(&["row", "col", "rn"]);
    let saturates = decoder.flag("satfinite");
    let elements: Vec<Element> = std::iter::from_fn(|| decoder.take(Element::named)).collect();
    let [d, a, b, c] = match elements[..] {
        [d, c] => [d, HALF, HALF, c],
        [d, a, b, c] => [d, a, b, c],
        _ => return Err(decoder.unsupported()),
    };
    if !are_compatible(a, b, c) || !are_compatible(a, b, d) {
        return Err(decoder.unsupported());
    }
    let operands = Operands {
        d: Matrix::Accumulator.fragment(decoder, Role::Result, shape, d, true)?,
        a: Matrix::A.fragment(decoder, Role::Source(1), shape, a, true)?,
        b: Matrix::B.fragment(decoder, Role::Source(2), shape, b, true)?,
        c: Matrix::Accumulator.fragment(decoder, Role::Source(3), shape, c, true)?,
    };
    Ok(whole_warp(decoder, move |context| {
        operands.multiply(context, shape, saturates);
        Ok(())
    }))
}

fn transfer(decoder: &mut Decoder, shape: Shape, loads: bool) -> Decoded<Action> {
    let matrix = match decoder.one_of(&["a", "b", "c", "d"]) {
        Some("a") => Matrix::A,
        Some("b") => Matrix::B,
        _ => Matrix::Accumulator,
    };
    let is_by_rows = decoder.one_of(&["row", "col"]) == Some("row");
    let space = decoder.space();
    let element = decoder.required(Element::named)?;
    if !loads && matrix != Matrix::Accumulator {
        return Err(decoder.unsupported());
    }
    let fragment =
        matrix.fragment(decoder, if loads { Role::Result } else { Role::Source(1) }, shape, element, is_by_rows)?;
    let (rows, columns) = matrix.sizes(shape);
    let (lines, line_length) = if is_by_rows { (rows, columns) } else { (columns, rows) };
    let stride = match decoder.operand_count() {
        3.. => decoder.source(2, Type::U32)?,
        _ => decoder.number(Type::U32, line_length as u64),
    };
    let line_bytes = line_length * element.bits() as usize / 8;
    let piece_bytes = PIECE_BYTES.min(line_bytes);
    let (address, site) =
        decoder.site(loads.into(), space, if loads { Access::Read } else { Access::Write }, piece_bytes as u32)?;
    let space = site.space;
    let transfer = Transfer::decode(decoder, fragment, site);
    Ok(whole_warp(decoder, move |context| {
        let starts = context.addresses(address, space);
        let stride = context.warp.registers.get(stride, 0) * u64::from(element.bits()) / 8;
        if let Some(lane) = (1..32).find(|&lane| starts[lane] != starts[0]) {
            let cause = "divergent warp operation: `wmma` needs one address for all lanes";
            return Err(context.fault(lane, FaultKind::Divergence, cause));
        }
        let mut pieces = [0; MOST_PIECES];
        let pieces = &mut pieces[..lines * line_bytes / piece_bytes];
        for (line, number) in pieces.chunks_exact_mut(line_bytes / piece_bytes).zip(0..) {
            let start = starts[0].wrapping_add(number * stride);
            line.iter_mut().zip(0..).for_each(|(piece, index)| *piece = start.wrapping_add(index * piece_bytes as u64));
        }
        if loads { transfer.load(context, pieces) } else { transfer.store(context, pieces) }
    }))
}
