//! A warp's registers: a row of 32 lanes for each, and a mask for each predicate.

use std::array::from_fn;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

pub const ALL_LANES: u32 = u32::MAX;

/// Where a register, a special register or a constant is kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Slot {
    pub index: u32,
    pub width: Width,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Width {
    Predicate,
    /// `!p`.
    NegatedPredicate,
    /// Up to 32 bits, in one row.
    Narrow,
    /// 64 bits, in two.
    Wide,
}

impl Width {
    pub fn of(bits: u32) -> Self {
        match bits {
            1 => Self::Predicate,
            ..=32 => Self::Narrow,
            _ => Self::Wide,
        }
    }
}

#[derive(Clone, Copy, Hash)]
#[repr(C, align(64))]
struct Row([u32; 32]);

// SAFETY: it is 128 bytes of integers, with no padding.
unsafe impl bytemuck::Zeroable for Row {}
// SAFETY: as above.
unsafe impl Pod for Row {}

#[derive(Hash)]
pub struct Registers {
    rows: Vec<Row>,
    pub predicates: Vec<u32>,
}

/// `array::from_fn` is not always inlined, and would then be compiled without the caller's vector instructions.
#[inline(always)]
pub fn for_all_lanes<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; 32] {
    let mut values = [T::default(); 32];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

/// For each mask of so many lanes, 32 bytes in which those lanes are all ones.
const fn expanded_masks<const COUNT: usize>() -> [[u32; 8]; COUNT] {
    let mut table = [[0; 8]; COUNT];
    let mut index = 0;
    while index < 8 * COUNT {
        let mask = index / 8;
        let lane = index % 8 * COUNT.ilog2() as usize / 8;
        table[mask][index % 8] = (mask as u32 >> lane & 1).wrapping_neg();
        index += 1;
    }
    table
}

/// Replaces these lanes of the row. A plain selection would be compiled to masked stores, which AMD's CPUs do slowly.
#[inline(always)]
pub fn blend<T: Pod>(row: &mut [T; 32], lanes: u32, values: [T; 32]) {
    static NARROW: [[u32; 8]; 256] = expanded_masks();
    static WIDE: [[u32; 8]; 16] = expanded_masks();
    if lanes == ALL_LANES {
        *row = values;
        return;
    }
    let (row, values): (&mut [[u32; 8]], &[[u32; 8]]) = (cast_slice_mut(row), cast_slice(&values));
    // As a loop, it would be vectorised across the parts and not within each.
    macro_rules! blend_parts {
        ($table:ident, $($part:literal)*) => {$(
            let mask = $table[(lanes >> ($table.len().ilog2() * $part)) as usize % $table.len()];
            for word in 0..8 {
                row[$part][word] ^= (row[$part][word] ^ values[$part][word]) & mask[word];
            }
        )*};
    }
    if size_of::<T>() == 4 {
        blend_parts!(NARROW, 0 1 2 3);
    } else {
        blend_parts!(WIDE, 0 1 2 3 4 5 6 7);
    }
}

impl Registers {
    pub fn new(rows: usize, predicates: usize) -> Self {
        Self { rows: vec![Row([0; 32]); rows], predicates: vec![0; predicates] }
    }

    /// `T` must be as wide as the slot.
    #[inline(always)]
    pub fn row<T: Pod>(&self, slot: Slot) -> &[T; 32] {
        let rows = &self.rows[slot.index as usize..slot.index as usize + size_of::<T>() / 4];
        cast_slice(rows).try_into().expect("a row has 32 lanes")
    }

    #[inline(always)]
    pub fn row_mut<T: Pod>(&mut self, slot: Slot) -> &mut [T; 32] {
        let rows = &mut self.rows[slot.index as usize..slot.index as usize + size_of::<T>() / 4];
        cast_slice_mut(rows).try_into().expect("a row has 32 lanes")
    }

    #[inline(always)]
    pub fn write<T: Pod>(&mut self, slot: Slot, lanes: u32, values: [T; 32]) {
        blend(self.row_mut(slot), lanes, values);
    }

    #[inline(always)]
    pub fn mask(&self, slot: Slot) -> u32 {
        self.predicates[slot.index as usize] ^ if slot.width == Width::NegatedPredicate { ALL_LANES } else { 0 }
    }

    #[inline(always)]
    pub fn write_mask(&mut self, slot: Slot, lanes: u32, mask: u32) {
        let predicate = &mut self.predicates[slot.index as usize];
        *predicate = *predicate & !lanes | mask & lanes;
    }

    /// One lane of a slot of any width.
    #[inline(always)]
    pub fn get(&self, slot: Slot, lane: usize) -> u64 {
        match slot.width {
            Width::Narrow => self.row::<u32>(slot)[lane].into(),
            Width::Wide => self.row::<u64>(slot)[lane],
            Width::Predicate | Width::NegatedPredicate => (self.mask(slot) >> lane & 1).into(),
        }
    }

    #[inline(always)]
    pub fn get_each<const N: usize>(&self, slots: [Slot; N], lane: usize) -> [u64; N] {
        from_fn(|index| self.get(slots[index], lane))
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, lane: usize, bits: u64) {
        match slot.width {
            Width::Narrow => self.row_mut(slot)[lane] = bits as u32,
            Width::Wide => self.row_mut(slot)[lane] = bits,
            Width::Predicate | Width::NegatedPredicate => self.write_mask(slot, 1 << lane, (bits as u32 & 1) << lane),
        }
    }

    /// Gives these lanes one value.
    #[inline(always)]
    pub fn fill(&mut self, slot: Slot, lanes: u32, bits: u64) {
        match slot.width {
            Width::Narrow => self.write(slot, lanes, [bits as u32; 32]),
            Width::Wide => self.write(slot, lanes, [bits; 32]),
            _ => self.write_mask(slot, lanes, (bits as u32 & 1).wrapping_neg()),
        }
    }
}
