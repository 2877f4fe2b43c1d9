//! `mma.sync` and `wgmma` against dot products that were recorded from real cards.
//!
//! The recordings are those of F. A. Khattak and M. Mikaitis (north-numerical-computing/MATLAB-tensor-core), and are
//! not part of this project. `LLTM_TENSOR_CORE_RECORDINGS` names a folder with files such as `h100-bf16.txt`, in which a
//! line is `a[0..K] b[0..K] c d`, each the bits of an f32 in hex.

use std::path::PathBuf;

use super::{Bench, kernel_text};
use crate::{Card, Module, execute::Format};

/// One element of a product. Lanes 0 to 3 hold the first row of A, and lane 0 the first element of C and D.
///
/// They hold the first column of B too, unless it is a `wgmma`, which reads that from shared memory.
fn dot_product(card: Card, format: Format, sum: Format) -> impl Fn(&[f64], &[f64], u32) -> u32 {
    let factor = format!("{format:?}").to_lowercase();
    let terms = 256 / format.bits();
    let is_of_warpgroup = card == Card::H100 && format.bits() == 8;
    let product = match sum {
        _ if is_of_warpgroup => format!(
            ".shared .align 128 .b8 tile[256]; mov.u32 %r8, tile; setp.lt.u32 %p2, %r0, 64; mad.lo.u32 %r9, %r0, 4, %r8;
            @%p2 st.shared.b32 [%r9], 0; bar.sync 0; setp.lt.u32 %p2, %r0, 4;
            @%p2 st.shared.b32 [%r9], %r3; @%p2 st.shared.b32 [%r9+128], %r4; fence.proxy.async; bar.sync 0;
            bfe.u32 %r8, %r8, 4, 14; or.b32 %r8, %r8, 0x80000; cvt.u64.u32 %d1, %r8; mov.b32 %r6, %r5; wgmma.fence.sync.aligned;
            wgmma.mma_async.sync.aligned.m64n8k32.f32.{factor}.{factor} {{%r6, %r7, %r10, %r11}}, {{%r1, 0, %r2, 0}}, %d1, 1, 1, 1;
            wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        ),
        Format::F16 => "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%r6, %r7}, {%r1, 0, %r2, 0}, {%r3, %r4}, {%r5, 0};".into(),
        _ => format!(
            "mma.sync.aligned.m16n8k{terms}.row.col.f32.{factor}.{factor}.f32
            {{%r6, %r7, %r8, %r9}}, {{%r1, 0, %r2, 0}}, {{%r3, %r4}}, {{%r5, 0, 0, 0}};"
        ),
    };
    let body = format!(
        "mad.lo.u64 %in, %lane, 32, %in; ld.v4.b32 {{%r1, %r2, %r3, %r4}}, [%in]; ld.b32 %r5, [%in+16];
        {product} setp.eq.u32 %p1, %r0, 0; @%p1 st.b32 [%out], %r6;"
    );
    let module = Module::parse(&kernel_text(&body)).unwrap();
    move |a, b, addend| {
        let mut lanes = [[0u32; 8]; 128];
        let run = 32 / format.bits() as usize;
        for (factor, first_register) in [(a, 0), (b, 2)] {
            for (k, &value) in factor.iter().enumerate() {
                let shift = format.bits() as usize * (k % run);
                lanes[k / run % 4][first_register + k / run / 4] |= (format.encode(value) as u32) << shift;
            }
        }
        lanes[0][4] = sum.encode(sum.nearest(f32::from_bits(addend).into())) as u32;
        let mut bench = Bench::new(1, if is_of_warpgroup { 128 } else { 32 }).with(&lanes).with(&[0u32]);
        bench.launch.card = card;
        sum.to_f32(bench.result(&module, "test")[0]).to_bits()
    }
}

#[test]
#[ignore = "needs the recordings, in the folder that LLTM_TENSOR_CORE_RECORDINGS names"]
fn every_recording_matches_bit_for_bit() {
    use Format::{Bf16, E4m3, E5m2, F16, F32, Tf32};
    let folder = PathBuf::from(std::env::var_os("LLTM_TENSOR_CORE_RECORDINGS").expect("the recordings' folder"));
    let wide = [("fp16", F16, F32), ("bf16", Bf16, F32), ("tf32", Tf32, F32), ("fp16-to-fp16", F16, F16)];
    let narrow = [("e4m3-to-fp32", E4m3, F32), ("e5m2-to-fp32", E5m2, F32)];
    let mut matched = 0;
    for (architecture, card_name, sets) in
        [(80, "a100", &wide[..]), (89, "ada", &narrow), (90, "h100", &wide), (90, "h100", &narrow)]
    {
        for &(set_name, format, sum) in sets {
            let dot = dot_product(Card::of(architecture).unwrap(), format, sum);
            for line in std::fs::read_to_string(folder.join(format!("{card_name}-{set_name}.txt"))).unwrap().lines() {
                let words: Vec<u32> = line.split(' ').map(|word| u32::from_str_radix(word, 16).unwrap()).collect();
                let (factors, &[addend, recorded]) = words.split_last_chunk().unwrap();
                let factors: Vec<f64> = factors.iter().map(|&bits| f32::from_bits(bits).into()).collect();
                let (a, b) = factors.split_at(factors.len() / 2);
                assert_eq!(dot(a, b, addend), recorded, "{card_name} {set_name}: {line}");
                matched += 1;
            }
        }
    }
    assert!(matched >= 6000, "only {matched} recordings were found");
}

#[test]
fn a_sum_scales_with_its_terms_across_the_whole_range() {
    // Very small and very large terms take another path.
    let dot = dot_product(Card::H100, Format::Bf16, Format::F32);
    let a: Vec<f64> = (0..16).map(|term| f64::from(131 + 7 * term) * 2f64.powi(-8 - term)).collect();
    let sum = |scale: i32| {
        f64::from(f32::from_bits(dot(&a, &Vec::from_iter(a.iter().map(|value| -value * 2f64.powi(scale))), 0)))
    };
    assert!(sum(0) < -0.25);
    assert_eq!([sum(-95), sum(120)], [-95, 120].map(|scale| sum(0) * 2f64.powi(scale)));
}

#[test]
fn small_terms_are_cut_at_each_cards_own_bit() {
    // Eight products of 2^-25 add up to 2^-22, if bits that far below the addend's first are kept.
    let a = [2f64.powi(-12); 8];
    let b = [2f64.powi(-13); 8];
    let sum = |card| f32::from_bits(dot_product(card, Format::Bf16, Format::F32)(&a, &b, 1f32.to_bits()));
    assert_eq!([sum(Card::A100), sum(Card::H100)], [1.0, 1.0 + 2f32.powi(-22)]);
}
