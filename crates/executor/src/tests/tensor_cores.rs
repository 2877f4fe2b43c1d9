//! `mma.sync` against dot products that were recorded from real cards.
//!
//! The recordings are those of F. A. Khattak and M. Mikaitis (north-numerical-computing/MATLAB-tensor-core), and are
//! not part of this project. `LLTM_TENSOR_CORE_RECORDINGS` names a folder with files such as `h100-bf16.txt`, in which a
//! line is `a[0..K] b[0..K] c d`, each the bits of an f32 in hex.

use std::path::PathBuf;

use super::{Bench, kernel_text};
use crate::{Card, Module, execute::Format};

/// Lanes 0 to 3 hold the first row of A and the first column of B, and lane 0 the first element of C and D.
fn dot_product(card: Card, format: Format) -> impl Fn(&[f64], &[f64], u32) -> u32 {
    let instruction = match format {
        Format::F16 => "m16n8k16.row.col.f32.f16.f16.f32",
        Format::Bf16 => "m16n8k16.row.col.f32.bf16.bf16.f32",
        _ => "m16n8k8.row.col.f32.tf32.tf32.f32",
    };
    let body = format!(
        "mad.lo.u64 %in, %lane, 32, %in; ld.v4.b32 {{%r1, %r2, %r3, %r4}}, [%in]; ld.b32 %r5, [%in+16];
        mma.sync.aligned.{instruction} {{%r6, %r7, %r8, %r9}}, {{%r1, 0, %r2, 0}}, {{%r3, %r4}}, {{%r5, 0, 0, 0}};
        setp.eq.u32 %p1, %r0, 0; @%p1 st.b32 [%out], %r6;"
    );
    let module = Module::parse(&kernel_text(&body)).unwrap();
    move |a, b, addend| {
        let mut lanes = [[0u32; 8]; 32];
        let run = 32 / format.bits() as usize;
        for (factor, first_register) in [(a, 0), (b, 2)] {
            for (k, &value) in factor.iter().enumerate() {
                lanes[k / run % 4][first_register + k / run / 4] |= (format.encode(value) as u32) << (16 * (k % run));
            }
        }
        lanes[0][4] = addend;
        let mut bench = Bench::new(1, 32).with(&lanes).with(&[0u32]);
        bench.launch.card = card;
        bench.result(&module, "test")[0]
    }
}

#[test]
#[ignore = "needs the recordings, in the folder that LLTM_TENSOR_CORE_RECORDINGS names"]
fn every_recording_matches_bit_for_bit() {
    let folder = PathBuf::from(std::env::var_os("LLTM_TENSOR_CORE_RECORDINGS").expect("the recordings' folder"));
    let mut matched = 0;
    for (card, card_name) in [(Card::A100, "a100"), (Card::H100, "h100")] {
        for (format, format_name) in [(Format::F16, "fp16"), (Format::Bf16, "bf16"), (Format::Tf32, "tf32")] {
            let dot = dot_product(card, format);
            for line in std::fs::read_to_string(folder.join(format!("{card_name}-{format_name}.txt"))).unwrap().lines()
            {
                let words: Vec<u32> = line.split(' ').map(|word| u32::from_str_radix(word, 16).unwrap()).collect();
                let (factors, &[addend, recorded]) = words.split_last_chunk().unwrap();
                let factors: Vec<f64> = factors.iter().map(|&bits| f32::from_bits(bits).into()).collect();
                let (a, b) = factors.split_at(factors.len() / 2);
                assert_eq!(dot(a, b, addend), recorded, "{card_name} {format_name}: {line}");
                matched += 1;
            }
        }
    }
    assert!(matched >= 3000, "only {matched} recordings were found");
}

#[test]
fn small_terms_are_cut_at_each_cards_own_bit() {
    // Eight products of 2^-25 add up to 2^-22, if bits that far below the addend's first are kept.
    let a = [2f64.powi(-12); 8];
    let b = [2f64.powi(-13); 8];
    let sum = |card| f32::from_bits(dot_product(card, Format::Bf16)(&a, &b, 1f32.to_bits()));
    assert_eq!([sum(Card::A100), sum(Card::H100)], [1.0, 1.0 + 2f32.powi(-22)]);
}
