//! `wmma`. Its fragments' layout is not specified, so here each lane simply holds a run of the matrix.

use super::{
    collective::{order_memory, whole_warp},
    mma::{Fragment, Shape, product},
};
use crate::{
    FaultKind,
    checks::Access,
    execute::{
        access::{read, write},
        decoder::{Decoded, Decoder},
        program::Action,
        registers::{ALL_LANES, for_all_lanes},
        rounding::Format,
    },
    ptx::Type,
};

/// Lines of a matrix start at multiples of this, and are moved in pieces of this size.
const PIECE_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Matrix {
    A,
    /// Held as its transpose.
    B,
    Accumulator,
}

impl Matrix {
    /// Rows and columns.
    fn sizes(self, Shape { m, n, k }: Shape) -> (usize, usize) {
        match self {
            Self::A => (m, k),
            Self::B => (n, k),
            Self::Accumulator => (m, n),
        }
    }

    fn fragment(
        self,
        decoder: &mut Decoder,
        operand: (usize, bool),
        shape: Shape,
        format: Format,
    ) -> Decoded<Fragment> {
        let Shape { m, n, k } = shape;
        let (rows, columns) = self.sizes(shape);
        let is_known = match ((m, n, k), self == Self::Accumulator) {
            ((16, 16, 16) | (32, 8, 16) | (8, 32, 16), false) => matches!(format, Format::F16 | Format::Bf16),
            ((16, 16, 16) | (32, 8, 16) | (8, 32, 16), true) => matches!(format, Format::F16 | Format::F32),
            ((16, 16, 8), is_accumulator) => format == if is_accumulator { Format::F32 } else { Format::Tf32 },
            ((8, 8, 4), _) => format == Format::F64,
            _ => false,
        };
        if !is_known {
            return Err(decoder.unsupported());
        }
        // A factor in f16 always has 16 elements a lane, so some are held twice or more.
        let elements = if format == Format::F16 && self != Self::Accumulator { 16 } else { rows * columns / 32 };
        Fragment::decode(decoder, operand, (format, elements), |lane, element| {
            (lane * elements + element) % (rows * columns)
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
    decoder.ignore(&["row", "col", "rn"]);
    let formats: Vec<Format> = std::iter::from_fn(|| Fragment::take_format(decoder).ok()).collect();
    let [d, a, b, c] = match formats[..] {
        [d, c] => [d, Format::F16, Format::F16, c],
        [d, a, b, c] => [d, a, b, c],
        _ => return Err(decoder.unsupported()),
    };
    let fragments = [
        Matrix::Accumulator.fragment(decoder, (0, true), shape, d)?,
        Matrix::A.fragment(decoder, (1, false), shape, a)?,
        Matrix::B.fragment(decoder, (2, false), shape, b)?,
        Matrix::Accumulator.fragment(decoder, (3, false), shape, c)?,
    ];
    Ok(product(decoder, shape, fragments))
}

fn transfer(decoder: &mut Decoder, shape: Shape, loads: bool) -> Decoded<Action> {
    let matrix = match decoder.one_of(&["a", "b", "c", "d"]) {
        Some("a") => Matrix::A,
        Some("b") => Matrix::B,
        _ => Matrix::Accumulator,
    };
    let is_by_rows = (decoder.one_of(&["row", "col"]) == Some("row")) != (matrix == Matrix::B);
    let space = decoder.space();
    let format = Fragment::take_format(decoder)?;
    let fragment = matrix.fragment(decoder, (1, loads), shape, format)?;
    let (rows, columns) = matrix.sizes(shape);
    let element = format.bits() as usize / 8;
    let line_length = if is_by_rows { columns } else { rows };
    let stride = if decoder.operand_count() > 2 {
        decoder.source(2, Type::U32)?
    } else {
        decoder.number(Type::U32, line_length as u64)
    };
    let (address, site) =
        decoder.site(loads.into(), space, if loads { Access::Read } else { Access::Write }, PIECE_BYTES as u32)?;
    let space = site.space;
    let site = decoder.add_site(site);
    let pieces = rows * columns * element / PIECE_BYTES;
    let pieces_in_line = line_length * element / PIECE_BYTES;
    Ok(whole_warp(decoder, move |context| {
        let starts = context.addresses(address, space);
        let stride = context.warp.registers.get(stride, 0) * element as u64;
        if let Some(lane) = (1..32).find(|&lane| starts[lane] != starts[0]) {
            return Err(context.fault(
                lane,
                FaultKind::Divergence,
                "divergent warp operation: `wmma` needs one address for all lanes",
            ));
        }
        order_memory(context, ALL_LANES);
        let mut pointers = Vec::with_capacity(pieces);
        for first in (0..pieces).step_by(32) {
            let offset =
                |piece: usize| (piece / pieces_in_line) as u64 * stride + (piece % pieces_in_line * PIECE_BYTES) as u64;
            let addresses = for_all_lanes(|lane| starts[0].wrapping_add(offset(first + lane)));
            pointers.extend(context.locate(site, &addresses, ALL_LANES >> 32usize.saturating_sub(pieces - first))?);
        }
        let pointer = |place: usize| {
            let byte = element * if is_by_rows { place } else { place % columns * rows + place / columns };
            pointers[byte / PIECE_BYTES] + (byte % PIECE_BYTES) as u64
        };
        if loads {
            // SAFETY: each piece is readable.
            fragment.write(&mut context.warp.registers, |place| unsafe { read(pointer(place), element as u32) });
            order_memory(context, ALL_LANES);
        } else {
            // SAFETY: each piece is writable.
            fragment
                .read(&context.warp.registers, |place, bits| unsafe { write(pointer(place), element as u32, bits) });
        }
        Ok(())
    }))
}
