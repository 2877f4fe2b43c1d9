//! A warp's share of a matrix, and the product of such shares.

use crate::{
    checks::Taint,
    execute::{
        context::Context,
        decoder::{Decoded, Decoder},
        registers::{ALL_LANES, Registers, Slot},
        rounding::Format,
        tensor_core::{Element, Product, Shape},
    },
    ptx::Type,
};

/// Whether an operand is an instruction's result, or its source at this index.
#[derive(Clone, Copy)]
pub enum Role {
    Result,
    Source(usize),
}

pub struct Fragment {
    pub element: Element,
    pub slots: Vec<Slot>,
    /// For each element of each register, where each lane's lies in the matrix.
    places: Vec<[u16; 32]>,
    /// The registers from here on repeat earlier ones.
    distinct_slots: usize,
}

/// The layout of `mma.sync`. Four lanes share a row. Each has `run` neighbouring columns, and its further elements
/// lie 8 rows down, then across. It gives a row and a column.
pub fn tiled(rows: usize, run: usize, lane: usize, element: usize) -> (usize, usize) {
    let tile = element / run;
    let tiles_down = rows / 8;
    (lane / 4 + 8 * (tile % tiles_down), 4 * run * (tile / tiles_down) + run * (lane % 4) + element % run)
}

impl Fragment {
    /// `place` takes a lane and one of its `elements`.
    pub fn decode(
        decoder: &mut Decoder,
        role: Role,
        element: Element,
        elements: usize,
        place: impl Fn(usize, usize) -> usize,
    ) -> Decoded<Self> {
        let kind = Type::Bits(element.bits().max(32));
        let in_register = (kind.bits() / element.bits()) as usize;
        let slots = match role {
            Role::Result => decoder.destination_vector(elements / in_register, kind)?,
            Role::Source(index) => decoder.source_vector(index, elements / in_register, kind)?,
        };
        if kind.bits() == 32 {
            slots.iter().try_for_each(|&slot| decoder.narrow(slot).map(drop))?;
        }
        let places: Vec<[u16; 32]> =
            (0..elements).map(|index| std::array::from_fn(|lane| place(lane, index) as u16)).collect();
        let distinct = (1..elements).find(|&index| places[index] == places[0]).unwrap_or(elements);
        Ok(Self { element, slots, places, distinct_slots: distinct.div_ceil(in_register) })
    }

    /// Each register with the places of its elements.
    fn registers(&self) -> impl Iterator<Item = (Slot, &[[u16; 32]])> {
        self.slots.iter().copied().zip(self.places.chunks_exact(self.places.len() / self.slots.len()))
    }

    /// For elements of up to 32 bits. Bits above an element's own are not cleared.
    pub fn read(&self, registers: &Registers, matrix: &mut [u32]) {
        for (slot, parts) in self.registers().take(self.distinct_slots) {
            let row = registers.row::<u32>(slot);
            for (places, shift) in parts.iter().zip((0..32).step_by(self.element.bits() as usize)) {
                places.iter().zip(row).for_each(|(&place, bits)| matrix[usize::from(place)] = bits >> shift);
            }
        }
    }

    pub fn write(&self, registers: &mut Registers, matrix: &[u32]) {
        let mask = u32::MAX >> (32 - self.element.bits());
        for (index, (slot, parts)) in self.registers().enumerate() {
            let mut row = [0; 32];
            if index >= self.distinct_slots {
                row = *registers.row(self.slots[index % self.distinct_slots]);
            } else {
                for (places, shift) in parts.iter().zip((0..32).step_by(self.element.bits() as usize)) {
                    row.iter_mut()
                        .zip(places)
                        .for_each(|(bits, &place)| *bits |= (matrix[usize::from(place)] & mask) << shift);
                }
            }
            *registers.row_mut(slot) = row;
        }
    }

    /// Each element as its register, its lane, its first bit there and its place.
    pub fn elements(&self) -> impl Iterator<Item = (Slot, usize, u32, usize)> {
        self.registers().flat_map(move |(slot, parts)| {
            let parts = parts.iter().zip((0..).step_by(self.element.bits() as usize));
            parts.flat_map(move |(places, bit)| (0..32).map(move |lane| (slot, lane, bit, places[lane].into())))
        })
    }

    /// The taint of each element by its place. It is empty if none is poisoned.
    pub fn taints(&self, context: &Context) -> Vec<Taint> {
        let poison = &context.warp.poison;
        if !context.warp.is_poisoned || poison.lanes_of_any(&self.slots) == 0 {
            return Vec::new();
        }
        let mut taints = vec![Taint::default(); 32 * self.places.len()];
        for (slot, lane, bit, place) in self.elements() {
            taints[place] = poison.get(slot, lane).part(bit / 8, self.element.bits().div_ceil(8));
        }
        taints
    }

    /// With no function, it is clean.
    pub fn set_taints(&self, context: &mut Context, taint_at: Option<impl Fn(usize) -> Taint>) {
        if context.warp.is_poisoned {
            self.slots.iter().for_each(|&slot| context.warp.poison.clean(slot, ALL_LANES));
        }
        let Some(taint_at) = taint_at else { return };
        for (slot, lane, bit, place) in self.elements() {
            let taint = taint_at(place).part(0, self.element.bits().div_ceil(8)).moved_up(bit / 8);
            if !taint.is_clean() {
                context.set_taint(slot, lane, context.warp.poison.get(slot, lane).union(taint));
            }
        }
    }
}

/// A poisoned factor spoils its row or its column of the result, and no more. Each list may be empty.
pub fn taint_product(context: &mut Context, Shape { m, n, k }: Shape, [a, b, c]: [Vec<Taint>; 3], result: &Fragment) {
    let is_poisoned = !(a.is_empty() && b.is_empty() && c.is_empty());
    let at = |taints: &[Taint], place: usize| taints.get(place).copied().unwrap_or_default();
    let any = |taints: &[Taint], first: usize, step: usize| {
        (0..k).map(|term| at(taints, first + term * step)).fold(Taint::default(), Taint::union)
    };
    let lines = is_poisoned.then(|| {
        let rows: Vec<Taint> = (0..m).map(|row| any(&a, row * k, 1)).collect();
        let columns: Vec<Taint> = (0..n).map(|column| any(&b, column, n)).collect();
        move |place: usize| rows[place / n].union(columns[place % n]).union(at(&c, place)).spread(u8::MAX)
    });
    result.set_taints(context, lines);
}

/// The result, and the three operands, of a product whose operands are all in registers.
pub struct Operands {
    pub d: Fragment,
    pub a: Fragment,
    pub b: Fragment,
    pub c: Fragment,
}

impl Operands {
    pub fn multiply(&self, context: &mut Context, shape: Shape, saturates: bool) {
        let Self { d, a, b, c } = self;
        let taints = [a, b, c].map(|fragment| fragment.taints(context));
        let registers = &mut context.warp.registers;
        if d.element == Element::Float(Format::F64) {
            self.multiply_doubles(registers, shape);
        } else {
            let matrices = &mut context.grid.matrices;
            matrices.resize(shape);
            a.read(registers, &mut matrices.a);
            b.read(registers, &mut matrices.b);
            c.read(registers, &mut matrices.c);
            let product = Product {
                shape,
                a: a.element,
                b: b.element,
                c: c.element,
                d: d.element,
                saturates,
                is_of_warpgroup: false,
            };
            product.run(context.grid.launch.card.architecture, matrices);
            d.write(registers, &matrices.c);
        }
        taint_product(context, shape, taints, d);
    }

    /// These are a chain of fused multiply-adds.
    fn multiply_doubles(&self, registers: &mut Registers, Shape { n, k, .. }: Shape) {
        let [a, b, c] = [&self.a, &self.b, &self.c].map(|fragment| {
            let mut matrix = vec![0.0; 32 * fragment.slots.len()];
            fragment
                .elements()
                .for_each(|(slot, lane, _, place)| matrix[place] = f64::from_bits(registers.get(slot, lane)));
            matrix
        });
        for (slot, lane, _, place) in self.d.elements() {
            let sum = (0..k).fold(c[place], |sum, term| a[place / n * k + term].mul_add(b[term * n + place % n], sum));
            registers.set(slot, lane, sum.to_bits());
        }
    }
}
