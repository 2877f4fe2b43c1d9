//! The pool of freed CPU tensors.

use lltm::unstable::torch;
use tch::{Device, Kind};

use crate::support::alone;

const MIB: usize = 1 << 20;

#[allow(unsafe_code)]
fn allocated_bytes() -> usize {
    // SAFETY: it only reads the allocator's counters.
    let counters = unsafe { libc::mallinfo2() };
    counters.uordblks + counters.hblkhd
}

#[test]
fn it_keeps_at_most_16_blocks_and_128_mib() {
    if !alone() {
        return;
    }
    let before = allocated_bytes();
    let kept_after = |count: usize, mib: usize| {
        let tensor = |_| torch::empty(&[mib * MIB / 4], Kind::Float, Device::Cpu).unwrap();
        drop((0..count).map(tensor).collect::<Vec<_>>());
        (allocated_bytes() + MIB / 2 - before) / MIB
    };
    assert_eq!([kept_after(40, 1), kept_after(5, 50), kept_after(1, 200)], [16, 100, 100]);
}
