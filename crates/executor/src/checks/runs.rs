//! Cuts a warp's access into runs, so that a history takes one step for a line and not one for each lane.

use lltm_protocol::LINE_BYTES;

use crate::lanes::mask_where;

/// Lanes that touch one line: all the same bytes, or else each the next bytes of the mask.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    pub line: u64,
    pub bytes: u128,
    pub lanes: u32,
    pub is_broadcast: bool,
}

#[inline(always)]
fn bytes_at(place: u64, count: u32) -> u128 {
    u128::MAX >> (u128::BITS - count) << (place % LINE_BYTES)
}

/// Each place must be a multiple of `width`. Without `may_broadcast`, lanes that share a place get a run each.
#[inline(always)]
pub fn for_each_run(places: &[u64; 32], lanes: u32, width: u32, may_broadcast: bool, mut visit: impl FnMut(Run)) {
    let mut before = [0; 32];
    before[1..].copy_from_slice(&places[..31]);
    let have_neighbour = lanes & lanes << 1;
    let repeats = have_neighbour & mask_where(|lane| places[lane] == before[lane]);
    let steps = have_neighbour & mask_where(|lane| places[lane].wrapping_sub(before[lane]) == width.into());
    let mut rest = lanes;
    while rest != 0 {
        let first = rest.trailing_zeros();
        let place = places[first as usize % 32];
        let followers = |mask: u32| (u64::from(mask) >> (first + 1)).trailing_ones();
        let is_broadcast = may_broadcast && followers(repeats) > 0;
        let room = (LINE_BYTES - place % LINE_BYTES) as u32 >> width.trailing_zeros();
        let count = if is_broadcast { 1 + followers(repeats) } else { room.min(1 + followers(steps)) };
        let mut run = Run {
            line: place / LINE_BYTES,
            bytes: bytes_at(place, if is_broadcast { width } else { count * width }),
            lanes: u32::MAX >> (32 - count) << first,
            is_broadcast,
        };
        rest &= !run.lanes;
        let mut last = places[(first + count - 1) as usize % 32];
        while rest != 0 && !is_broadcast {
            let next = rest.trailing_zeros();
            let place = places[next as usize % 32];
            if place <= last || place / LINE_BYTES != run.line {
                break;
            }
            last = place;
            run.bytes |= bytes_at(place, width);
            run.lanes |= 1 << next;
            rest &= rest - 1;
        }
        visit(run);
    }
}
