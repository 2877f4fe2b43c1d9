//! Masks of a warp's 32 lanes.

/// The lanes of a mask, lowest first.
#[inline]
pub fn each_lane(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline(always)]
pub fn mask_where(test: impl Fn(usize) -> bool) -> u32 {
    let mut mask = 0;
    for lane in 0..32 {
        mask |= if test(lane) { 1 << lane } else { 0 };
    }
    mask
}
