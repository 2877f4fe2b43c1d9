//! `mma.sync`, and the instructions that move matrices between registers and memory.

use super::{
    collective::{order_memory, whole_warp},
    fragment::{Fragment, Operands, Role, tiled},
};
use crate::{
    checks::{Access, Engine, Site, Taint},
    execute::{
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        program::Action,
        registers::ALL_LANES,
        rounding::Format,
        tensor_core::{Element, Shape},
    },
    lanes::each_lane,
    ptx::{Opcode, Space, Type},
};

const HALF: Element = Element::Float(Format::F16);
/// Of the largest matrix that one instruction moves.
const MOST_BYTES: usize = 1024;
const MOST_ELEMENTS: usize = 512;

/// Whether a card multiplies these into that.
pub fn are_compatible(a: Element, b: Element, sum: Element) -> bool {
    use Format::{Bf16, E4m3, E5m2, F16, F32, F64, Tf32};
    match (a, b, sum) {
        (Element::Float(a), Element::Float(b), Element::Float(sum)) => matches!(
            (a, b, sum),
            (F16, F16, F16 | F32)
                | (Bf16, Bf16, F32)
                | (Tf32, Tf32, F32)
                | (F64, F64, F64)
                | (E4m3 | E5m2, E4m3 | E5m2, F16 | F32)
        ),
        (Element::Integer(a), Element::Integer(b), Element::Integer(Type::S32)) => {
            a.bits() == b.bits() && a.bits() <= 8
        }
        _ => false,
    }
}

pub fn multiply(decoder: &mut Decoder) -> Decoded<Action> {
    let shape @ Shape { m, n, k } = decoder.required(Shape::named)?;
    let d = decoder.required(Element::named)?;
    let a = decoder.required(Element::named)?;
    let b = decoder.required(Element::named)?;
    let c = decoder.required(Element::named)?;
    let run = (32 / a.bits()).max(1) as usize;
    let is_known = match (m, n, a) {
        (8, 8, Element::Float(Format::F64) | Element::Integer(_)) => k == 4 * run,
        (16, 8, Element::Float(Format::F64)) => [4, 8, 16].contains(&k),
        (16, 8, _) => [4 * run, 8 * run].contains(&k),
        _ => false,
    };
    let layouts = decoder.instruction.modifiers().filter(|&name| name == "row" || name == "col");
    if !(is_known && are_compatible(a, b, d) && are_compatible(a, b, c) && layouts.eq(["row", "col"])) {
        return Err(decoder.unsupported());
    }
    decoder.ignore(&["row", "col", "rn"]);
    let saturates = decoder.flag("satfinite");
    let by_rows = |columns: usize, run: usize| {
        move |lane, element| {
            let (row, column) = tiled(m, run, lane, element);
            row * columns + column
        }
    };
    let by_columns = |lane, element| {
        let (column, row) = tiled(n, run, lane, element);
        row * n + column
    };
    let operands = Operands {
        d: Fragment::decode(decoder, Role::Result, d, m * n / 32, by_rows(n, 2))?,
        a: Fragment::decode(decoder, Role::Source(1), a, m * k / 32, by_rows(k, run))?,
        b: Fragment::decode(decoder, Role::Source(2), b, n * k / 32, by_columns)?,
        c: Fragment::decode(decoder, Role::Source(3), c, m * n / 32, by_rows(n, 2))?,
    };
    Ok(whole_warp(decoder, move |context| {
        operands.multiply(context, shape, saturates);
        Ok(())
    }))
}

/// A fragment whose places count its elements in memory, where they lie in pieces of the site's size.
pub struct Transfer {
    pub fragment: Fragment,
    pub site: usize,
    pub piece_bytes: usize,
}

impl Transfer {
    pub fn decode(decoder: &mut Decoder, fragment: Fragment, site: Site) -> Self {
        let piece_bytes = site.bytes as usize;
        Self { fragment, site: decoder.add_site(Site { engine: Engine::Matrix, ..site }), piece_bytes }
    }

    /// Each 32 pieces, as their first one's number, their addresses and the lanes that stand for them.
    fn rounds(pieces: &[u64]) -> impl Iterator<Item = (usize, [u64; 32], u32)> {
        pieces.chunks(32).enumerate().map(|(round, part)| {
            let mut addresses = [0; 32];
            addresses[..part.len()].copy_from_slice(part);
            (32 * round, addresses, ALL_LANES >> (32 - part.len()))
        })
    }

    pub fn load(&self, context: &mut Context, pieces: &[u64]) -> Step {
        order_memory(context, ALL_LANES);
        let mut words = [0_u64; MOST_BYTES / 8];
        let memory: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let mut taints = Vec::new();
        for (first, addresses, lanes) in Self::rounds(pieces) {
            let pointers = context.locate(self.site, &addresses, lanes)?;
            for lane in each_lane(lanes) {
                let piece = &mut memory[(first + lane) * self.piece_bytes..][..self.piece_bytes];
                // SAFETY: the site's bytes are readable at each lane's pointer.
                unsafe { std::ptr::copy_nonoverlapping(pointers[lane] as *const u8, piece.as_mut_ptr(), piece.len()) };
            }
            for lane in each_lane(context.grid.suspects.lanes) {
                taints.resize(MOST_BYTES, Taint::default());
                for byte in 0..self.piece_bytes {
                    taints[(first + lane) * self.piece_bytes + byte] =
                        context.grid.suspects.taint_of(lane, byte as u32, 1);
                }
            }
        }
        let bits = self.fragment.element.bits() as usize;
        let registers = &mut context.warp.registers;
        let mut matrix = [0; MOST_ELEMENTS];
        let count = pieces.len() * self.piece_bytes * 8 / bits;
        match bits {
            4 => (0..count).for_each(|place| matrix[place] = (memory[place / 2] >> (place % 2 * 4)).into()),
            8 => matrix[..count].iter_mut().zip(memory).for_each(|(element, byte)| *element = (*byte).into()),
            16 => matrix[..count]
                .iter_mut()
                .zip(bytemuck::cast_slice::<_, u16>(&words))
                .for_each(|(element, half)| *element = (*half).into()),
            32 => matrix[..count].copy_from_slice(&bytemuck::cast_slice(&words)[..count]),
            _ => self.fragment.elements().for_each(|(slot, lane, _, place)| registers.set(slot, lane, words[place])),
        }
        if bits <= 32 {
            self.fragment.write(registers, &matrix);
        }
        let of_element = |place: usize| {
            let bytes = taints[place * bits / 8..][..bits.div_ceil(8)].iter().zip(0..);
            bytes.fold(Taint::default(), |all, (taint, byte)| all.union(taint.moved_up(byte)))
        };
        self.fragment.set_taints(context, Some(of_element).filter(|_| !taints.is_empty()));
        order_memory(context, ALL_LANES);
        Ok(())
    }

    /// Its elements have 16 bits or more.
    pub fn store(&self, context: &mut Context, pieces: &[u64]) -> Step {
        order_memory(context, ALL_LANES);
        let bytes = self.fragment.element.bits() as usize / 8;
        let mut memory = [0; MOST_BYTES + 32];
        for (slot, lane, bit, place) in self.fragment.elements() {
            memory[place * bytes..][..bytes]
                .copy_from_slice(&(context.warp.registers.get(slot, lane) >> bit).to_le_bytes()[..bytes]);
        }
        for (first, addresses, lanes) in Self::rounds(pieces) {
            let piece = |lane: usize| -> [u8; 32] {
                std::array::from_fn(|byte| memory[(first + lane) * self.piece_bytes + byte])
            };
            let pointers = context.locate(self.site, &addresses, lanes)?;
            if context.grid.suspects.has_clashes() {
                context.settle_clashes(self.site, &pointers, lanes, |_, lane| piece(lane));
            }
            for lane in each_lane(lanes) {
                // SAFETY: the site's bytes are writable at each lane's pointer.
                unsafe {
                    std::ptr::copy_nonoverlapping(piece(lane).as_ptr(), pointers[lane] as *mut u8, self.piece_bytes)
                };
            }
        }
        let taints =
            self.fragment.taints(context).into_iter().zip((0..).step_by(bytes)).filter(|(taint, _)| !taint.is_clean());
        context.store_taints(
            taints.map(|(taint, byte)| (0, pieces[byte / self.piece_bytes] + (byte % self.piece_bytes) as u64, taint)),
        );
        Ok(())
    }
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
    let fragment =
        Fragment::decode(decoder, if loads { Role::Result } else { Role::Source(1) }, HALF, 2 * count, place)?;
    let (address, site) = decoder.site(loads.into(), space, if loads { Access::Read } else { Access::Write }, 16)?;
    let transfer = Transfer::decode(decoder, fragment, Site { space: Space::Shared, ..site });
    Ok(whole_warp(decoder, move |context| {
        let rows = &context.addresses(address, space)[..8 * count];
        if loads { transfer.load(context, rows) } else { transfer.store(context, rows) }
    }))
}

pub fn transpose(decoder: &mut Decoder) -> Decoded<Action> {
    require_tiles_of_halves(decoder)?;
    let is_transposed = decoder.flag("trans");
    let target = Fragment::decode(decoder, Role::Result, HALF, 2, place_in_tiles(is_transposed))?;
    let source = Fragment::decode(decoder, Role::Source(1), HALF, 2, place_in_tiles(false))?;
    Ok(whole_warp(decoder, move |context| {
        let mut tile = [0; 64];
        let taints = source.taints(context);
        source.read(&context.warp.registers, &mut tile);
        target.write(&mut context.warp.registers, &tile);
        target.set_taints(context, Some(|place: usize| taints[place]).filter(|_| !taints.is_empty()));
        Ok(())
    }))
}
