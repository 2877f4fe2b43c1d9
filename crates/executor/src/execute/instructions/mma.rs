//! `mma.sync`, and the instructions that move its 8×8 matrices. The PTX manual gives their fragments' layouts.

use super::collective::{order_memory, whole_warp};
use crate::{
    checks::Access,
    execute::{
        access::{read, write},
        decoder::{Decoded, Decoder},
        program::Action,
        registers::{ALL_LANES, Registers, Slot},
        rounding::Format,
        tensor_core::TensorCore,
    },
    ptx::{Opcode, Type},
};

/// D = A·B + C, where A is `m` by `k` and B is `k` by `n`.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Shape {
    pub fn named(name: &str) -> Option<Self> {
        let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k')?;
        Some(Self { m: m.parse().ok()?, n: n.parse().ok()?, k: k.parse().ok()? })
    }
}

/// A warp's share of a matrix.
pub struct Fragment {
    pub format: Format,
    pub slots: Vec<Slot>,
    /// For each lane in turn, where each of its elements lies in the matrix, in row order.
    pub places: Vec<usize>,
}

impl Fragment {
    pub fn take_format(decoder: &mut Decoder) -> Decoded<Format> {
        decoder.required(|name| Format::of(Type::named(name)?).filter(|found| found.1 == 1).map(|found| found.0))
    }

    /// The operand at this index. `place` takes a lane and one of its `elements`.
    pub fn decode(
        decoder: &mut Decoder,
        (index, is_written): (usize, bool),
        (format, elements): (Format, usize),
        place: impl Fn(usize, usize) -> usize,
    ) -> Decoded<Self> {
        let kind = Type::Bits(format.bits().max(32));
        let count = if format.bits() == 16 { elements / 2 } else { elements };
        let slots = if is_written {
            decoder.destination_vector(count, kind)?
        } else {
            decoder.source_vector(index, count, kind)?
        };
        Ok(Self { format, slots, places: (0..32 * elements).map(|at| place(at / elements, at % elements)).collect() })
    }

    /// Each register of each lane, with the places of the one or two elements that it holds.
    fn registers(&self) -> impl Iterator<Item = (usize, Slot, &[usize])> {
        let places = self.places.chunks(if self.format.bits() == 16 { 2 } else { 1 });
        let registers = (0..32).flat_map(|lane| self.slots.iter().map(move |&slot| (lane, slot)));
        registers.zip(places).map(|((lane, slot), places)| (lane, slot, places))
    }

    /// Gives `visit` each element's place and bits.
    pub fn read(&self, registers: &Registers, mut visit: impl FnMut(usize, u64)) {
        for (lane, slot, places) in self.registers() {
            places.iter().zip([0, 16]).for_each(|(&place, shift)| visit(place, registers.get(slot, lane) >> shift));
        }
    }

    pub fn write(&self, registers: &mut Registers, bits: impl Fn(usize) -> u64) {
        for (lane, slot, places) in self.registers() {
            registers.set(slot, lane, places.iter().zip([0, 16]).map(|(&place, shift)| bits(place) << shift).sum());
        }
    }
}

/// B's fragment is that of its transpose, so that both factors of a dot product are rows.
pub fn product(decoder: &mut Decoder, Shape { n, k, .. }: Shape, [d, a, b, c]: [Fragment; 4]) -> Action {
    const MOST_ELEMENTS: usize = 512;
    whole_warp(decoder, move |context| {
        let registers = &mut context.warp.registers;
        let [left, right, addends] = [&a, &b, &c].map(|fragment| {
            let mut matrix = [0.0; MOST_ELEMENTS];
            fragment.read(registers, |place, bits| matrix[place] = fragment.format.decode(bits));
            matrix
        });
        let core = TensorCore::new(context.grid.launch.card.architecture, a.format, d.format);
        d.write(registers, |place| {
            d.format.encode(core.dot(&left[place / n * k..][..k], &right[place % n * k..][..k], addends[place]))
        });
        Ok(())
    })
}

pub fn multiply(decoder: &mut Decoder) -> Decoded<Action> {
    let shape @ Shape { m, n, k } = decoder.required(Shape::named)?;
    let [d, a, b, c] = [(); 4].map(|()| Fragment::take_format(decoder));
    let d = d?;
    let a = a?;
    let b = b?;
    let c = c?;
    let is_known = matches!(
        (a, d, (m, n, k)),
        (Format::F16, Format::F16 | Format::F32, (16, 8, 8 | 16))
            | (Format::Bf16, Format::F32, (16, 8, 8 | 16))
            | (Format::Tf32, Format::F32, (16, 8, 4 | 8))
            | (Format::F64, Format::F64, (8, 8, 4) | (16, 8, 4 | 8 | 16))
    );
    if !(is_known
        && a == b
        && c == d
        && decoder.instruction.modifiers().filter(|&name| name == "row" || name == "col").eq(["row", "col"]))
    {
        return Err(decoder.unsupported());
    }
    decoder.ignore(&["row", "col", "rn"]);
    // Four lanes share a row. Each has `run` neighbouring columns, and further elements lie 8 rows down, then across.
    let layout = |rows: usize, columns: usize, run: usize| {
        move |lane: usize, element: usize| {
            let tile = element / run;
            let tiles_down = rows / 8;
            (lane / 4 + 8 * (tile % tiles_down)) * columns
                + 4 * run * (tile / tiles_down)
                + run * (lane % 4)
                + element % run
        }
    };
    let run = if a.bits() == 16 { 2 } else { 1 };
    let fragments = [
        Fragment::decode(decoder, (0, true), (d, m * n / 32), layout(m, n, 2))?,
        Fragment::decode(decoder, (1, false), (a, m * k / 32), layout(m, k, run))?,
        Fragment::decode(decoder, (2, false), (b, n * k / 32), layout(n, k, run))?,
        Fragment::decode(decoder, (3, false), (c, m * n / 32), layout(m, n, 2))?,
    ];
    Ok(product(decoder, shape, fragments))
}

/// Where a lane's element lies among 8×8 matrices that follow each other.
fn place_in_tiles(is_transposed: bool) -> impl Fn(usize, usize) -> usize {
    move |lane, element| {
        let row = lane / 4;
        let column = 2 * (lane % 4) + element % 2;
        64 * (element / 2) + if is_transposed { 8 * column + row } else { 8 * row + column }
    }
}

fn require_tiles_of_halves(decoder: &mut Decoder) -> Decoded<()> {
    if decoder.flag("m8n8") && decoder.flag("b16") { Ok(()) } else { Err(decoder.unsupported()) }
}

/// `ldmatrix` and `stmatrix`. Each of the first lanes gives the address of one row.
pub fn transfer(decoder: &mut Decoder) -> Decoded<Action> {
    require_tiles_of_halves(decoder)?;
    let count: usize =
        decoder.required(|name| name.strip_prefix('x')?.parse().ok().filter(|count| [1, 2, 4].contains(count)))?;
    let space = decoder.space();
    let place = place_in_tiles(decoder.flag("trans"));
    let loads = decoder.instruction.opcode == Opcode::Ldmatrix;
    let fragment = Fragment::decode(decoder, (1, loads), (Format::F16, 2 * count), place)?;
    let (address, site) = decoder.site(loads.into(), space, if loads { Access::Read } else { Access::Write }, 16)?;
    let space = site.space;
    let site = decoder.add_site(site);
    Ok(whole_warp(decoder, move |context| {
        order_memory(context, ALL_LANES);
        let rows = context.locate(site, &context.addresses(address, space), ALL_LANES >> (32 - 8 * count))?;
        let pointer = |place: usize| rows[place / 8] + 2 * (place % 8) as u64;
        if loads {
            // SAFETY: each row's 16 bytes are readable.
            fragment.write(&mut context.warp.registers, |place| unsafe { read(pointer(place), 2) });
            order_memory(context, ALL_LANES);
        } else {
            // SAFETY: each row's 16 bytes are writable.
            fragment.read(&context.warp.registers, |place, bits| unsafe { write(pointer(place), 2, bits) });
        }
        Ok(())
    }))
}

pub fn transpose(decoder: &mut Decoder) -> Decoded<Action> {
    require_tiles_of_halves(decoder)?;
    let is_transposed = decoder.flag("trans");
    let target = Fragment::decode(decoder, (0, true), (Format::F16, 2), place_in_tiles(is_transposed))?;
    let source = Fragment::decode(decoder, (1, false), (Format::F16, 2), place_in_tiles(false))?;
    Ok(whole_warp(decoder, move |context| {
        let mut tile = [0; 64];
        source.read(&context.warp.registers, |place, bits| tile[place] = bits & 0xffff);
        target.write(&mut context.warp.registers, |place| tile[place]);
        Ok(())
    }))
}
