//! Tensor copies, and the 8-bit types.

use lltm_protocol::{TensorAxis, TensorElement, TensorMap};

use super::{Bench, kernel_text};
use crate::Module;

/// Copies the box of 32 by 8 words at column 4 and row -1 of a 20 by 6 tensor, and writes out shared memory as it is.
fn box_as_it_lands(swizzle: u8) -> Vec<u32> {
    let body = ".shared .align 1024 .b8 tile[1024]; .shared .align 8 .b64 full;
        mbarrier.init.shared.b64 [full], 1; mbarrier.arrive.expect_tx.shared.b64 _, [full], 1024;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%in, {4, -1}], [full];
        wait: mbarrier.try_wait.parity.shared.b64 %p1, [full], 0; @!%p1 bra wait;
        cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 1024;";
    let mut bench = Bench::new(1, 1).with(&Vec::from_iter(1..=120_u32));
    let mut map = TensorMap {
        address: bench.memory.live()[0].start,
        rank: 2,
        element: TensorElement::U32,
        swizzle,
        ..TensorMap::default()
    };
    map.axes[0] = TensorAxis { size: 20, box_size: 32, step: 1, stride: 0 };
    map.axes[1] = TensorAxis { size: 6, box_size: 8, step: 1, stride: 80 };
    bench.launch.parameters.clear();
    bench.with(&map.to_words()).with_output::<u32>(256).result(&Module::parse(&kernel_text(body)).unwrap(), "test")
}

#[test]
fn a_tensor_copy_fills_what_is_outside_with_zeros_and_swizzles_its_chunks() {
    let [plain, swizzled] = [0, 3].map(box_as_it_lands);
    for (row, column) in (0..8).flat_map(|row| (0..32).map(move |column| (row, column))) {
        let expected = if (1..7).contains(&row) && column < 16 { 20 * (row - 1) + column + 5 } else { 0 };
        assert_eq!([plain[32 * row + column], swizzled[32 * row + (column ^ (4 * row))]], [expected as u32; 2]);
    }
}

#[test]
fn conversions_to_eight_bits_round_to_even_and_saturate() {
    let convert = |format: &str, high: f32, low: f32| {
        let body = format!(
            "ld.v2.b32 {{%r1, %r2}}, [%in]; cvt.rn.satfinite.{format}.f32 %h1, %r1, %r2; cvt.rn.f16x2.{format} %r3, %h1;
            cvt.u32.u16 %r4, %h1; st.v2.b32 [%out], {{%r4, %r3}};"
        );
        Bench::new(1, 1)
            .with(&[high, low])
            .with(&[0_u32; 2])
            .result::<u32>(&Module::parse(&kernel_text(&body)).unwrap(), "test")
    };
    assert_eq!(convert("e4m3x2", 1e9, -1.0625), [0x7e_b8, 0x5f00_bc00]);
    assert_eq!(convert("e4m3x2", f32::NAN, 2f32.powi(-9)), [0x7f_01, 0x7fff_1800]);
    assert_eq!(convert("e5m2x2", f32::INFINITY, 1.375), [0x7b_3e, 0x7b00_3e00]);
}

#[test]
fn a_product_of_bytes_reads_each_with_its_own_sign() {
    // Every element of A is -2, and those of B are 255, 1, 2 and 3 in turn.
    let body = "mov.b32 %r1, 0xfefefefe; mov.b32 %r2, 0x030201ff;
        mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 {%r3, %r4, %r5, %r6}, {%r1, %r1, %r1, %r1}, {%r2, %r2}, {%r0, 0, 0, 0};
        mad.lo.u64 %out, %lane, 4, %out; st.b32 [%out], %r3;";
    let sums =
        Bench::new(1, 32).with(&[0]).with(&[0; 32]).result::<i32>(&Module::parse(&kernel_text(body)).unwrap(), "test");
    assert_eq!(sums, Vec::from_iter((0..32).map(|lane| lane - 2 * 8 * 261)));
}
