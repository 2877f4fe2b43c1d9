//! Single instructions, against answers worked out from the PTX manual and against each other.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{Bench, WITHOUT_VECTORS, kernel_text};
use crate::{
    FaultKind, Module,
    execute::{Format, Rounding},
};

/// Runs the instruction on each row of operands. `widths` has a letter for its result and each operand: `p`
/// for a predicate, and `h`, `r` and `d` for 16, 32 and 64 bits.
fn evaluate(instruction: &str, widths: &str, rows: &[[u64; 4]]) -> Vec<u64> {
    let names: Vec<String> =
        widths.chars().enumerate().map(|(index, letter)| format!("%{letter}{}", index + 1)).collect();
    let bits = |name: &str| {
        if name.starts_with("%h") {
            16
        } else if name.starts_with("%r") {
            32
        } else {
            64
        }
    };
    let mut body = String::from("mad.lo.u64 %in, %lane, 32, %in; mad.lo.u64 %out, %lane, 8, %out;");
    for (name, offset) in names[1..].iter().zip((0..).step_by(8)) {
        body += &match name.starts_with("%p") {
            true => format!("ld.u32 %r0, [%in+{offset}]; setp.ne.u32 {name}, %r0, 0;"),
            false => format!("ld.b{} {name}, [%in+{offset}];", bits(name)),
        };
    }
    body += &format!("{instruction} {};", names.join(", "));
    body += &match names[0].starts_with("%p") {
        true => "@%p1 st.u32 [%out], 1;".into(),
        false => format!("st.b{} [%out], {};", bits(&names[0]), names[0]),
    };
    let bench = Bench::new(1, rows.len() as u32).with(rows).with(&vec![0u64; rows.len()]);
    bench.result(&Module::parse(&kernel_text(&body)).unwrap(), "test")
}

fn single(value: f32) -> u64 {
    value.to_bits().into()
}

#[track_caller]
fn gives(instruction: &str, widths: &str, operands: &[u64], expected: u64) {
    let row = std::array::from_fn(|index| operands.get(index).copied().unwrap_or(0));
    let found = evaluate(instruction, widths, &[row])[0];
    assert_eq!(found, expected, "{instruction} {operands:x?} gave {found:#x}, not {expected:#x}");
}

#[test]
fn integers_wrap_saturate_and_keep_their_high_parts() {
    gives("add.s32", "rrr", &[0x7fff_ffff, 1], 0x8000_0000);
    gives("add.sat.s32", "rrr", &[0x7fff_ffff, 1], 0x7fff_ffff);
    gives("sub.sat.s32", "rrr", &[0x8000_0000, 1], 0x8000_0000);
    gives("mul.hi.s32", "rrr", &[0xffff_ffff, 2], 0xffff_ffff);
    gives("mul.hi.u32", "rrr", &[0xffff_ffff, 2], 1);
    gives("mul.hi.u64", "ddd", &[u64::MAX, u64::MAX], u64::MAX - 1);
    gives("mad.wide.s16", "rhhr", &[0xffff, 3, 10], 7);
    gives("mul24.lo.s32", "rrr", &[0x7f_ff_ff_ff, 5], 0xffff_fffb);
    gives("div.s32", "rrr", &[0xffff_fff9, 2], 0xffff_fffd);
    gives("rem.s32", "rrr", &[0xffff_fff9, 2], 0xffff_ffff);
    gives("div.s64", "ddd", &[1 << 63, u64::MAX], 1 << 63);
    gives("min.u16", "hhh", &[0xffff, 2], 2);
    gives("sad.s32", "rrrr", &[0xffff_ffff, 4, 1], 6);
    gives("dp4a.s32.u32", "rrrr", &[0x01ff_0203, 0xff02_0101, 1], 259);
    gives("add.cc.u32 %r9, %r2, %r3; addc.u32", "rrr", &[0xffff_ffff, 2], 2);
    // The machine's flag is set when there is no borrow.
    gives("sub.cc.u32 %r9, %r2, %r3; addc.u32", "rrr", &[1, 2], 3);
    gives("sub.cc.u32 %r9, %r2, %r3; addc.u32", "rrr", &[2, 1], 4);
    gives("sub.cc.u32 %r9, %r2, %r3; subc.u32", "rrr", &[1, 2], 0xffff_fffe);
}

#[test]
fn bit_fields_and_shifts_clamp_their_counts() {
    gives("shl.b32", "rrr", &[1, 32], 0);
    gives("shr.s32", "rrr", &[0x8000_0000, 99], 0xffff_ffff);
    gives("shr.u16", "hhr", &[0x8000, 15], 1);
    gives("shf.l.wrap.b32", "rrrr", &[0x8000_0000, 1, 33], 3);
    gives("shf.r.clamp.b32", "rrrr", &[5, 7, 40], 7);
    gives("bfe.s32", "rrrr", &[0xf0, 4, 4], 0xffff_ffff);
    gives("bfe.u32", "rrrr", &[0xf000_0000, 28, 8], 0xf);
    gives("bfi.b64", "dddrr", &[0xab, 1, 32, 32], 0xab_0000_0001);
    gives("prmt.b32", "rrrr", &[0x8302_0100, 0x0706_0504, 0xb740], 0xff07_0400);
    gives("lop3.b32", "rrrrr", &[0b1100, 0b1010, 0b0110, 0xea], 0b1110);
    gives("clz.b32", "rr", &[0], 32);
    gives("popc.b64", "rd", &[u64::MAX], 64);
    gives("brev.b32", "rr", &[1], 0x8000_0000);
    gives("bfind.shiftamt.u32", "rr", &[4], 29);
    gives("bfind.s32", "rr", &[0xffff_ffff], 0xffff_ffff);
    gives("bmsk.clamp.b32", "rrr", &[4, 40], 0xffff_fff0);
    gives("fns.b32", "rrrr", &[0xaaaa_aaaa, 2, 2], 5);
}

#[test]
fn conversions_round_and_saturate_as_a_card_does() {
    gives("cvt.rzi.s32.f32", "rr", &[single(3e10)], 0x7fff_ffff);
    gives("cvt.rzi.s32.f32", "rr", &[single(f32::NAN)], 0);
    gives("cvt.rzi.u32.f32", "rr", &[single(-1.0)], 0);
    gives("cvt.rzi.s64.f64", "dd", &[f64::NAN.to_bits()], 1 << 63);
    gives("cvt.rni.s32.f32", "rr", &[single(2.5)], 2);
    gives("cvt.rmi.f32.f32", "rr", &[single(-0.5)], single(-1.0));
    gives("cvt.sat.f32.f32", "rr", &[single(f32::NAN)], 0);
    gives("cvt.sat.u8.s32", "hr", &[300], 255);
    gives("cvt.s32.s8", "rh", &[0x80], 0xffff_ff80);
    gives("cvt.rz.f32.s32", "rr", &[0x7fff_ffff], 0x4eff_ffff);
    gives("cvt.rn.f32.u64", "rd", &[u64::MAX], 0x5f80_0000);
    gives("cvt.rn.f16.f32", "hr", &[single(65520.0)], 0x7c00);
    gives("cvt.rz.f16.f32", "hr", &[single(1e9)], 0x7bff);
    gives("cvt.rn.satfinite.f16.f32", "hr", &[single(f32::INFINITY)], 0x7bff);
    gives("cvt.rn.f16.f32", "hr", &[single(3e-8)], 1);
    gives("cvt.rn.bf16x2.f32", "rrr", &[single(1.0), 0x4000_8000], 0x3f80_4000);
    gives("cvt.rn.relu.f16.f32", "hr", &[single(-3.0)], 0);
    gives("cvt.rna.tf32.f32", "rr", &[0x3f80_1000], 0x3f80_2000);
    gives("cvt.f32.bf16", "rh", &[0xbfc0], single(-1.5));
}

#[test]
fn floats_follow_their_modifiers() {
    gives("add.rp.f32", "rrr", &[single(1.0), single(1e-30)], single(1f32.next_up()));
    gives("add.rm.f32", "rrr", &[single(1.0), single(-1.0)], single(-0.0));
    gives("add.rz.f64", "ddd", &[1f64.to_bits(), (-1e-300f64).to_bits()], 1f64.next_down().to_bits());
    gives("mul.rz.f32", "rrr", &[single(1e30), single(1e30)], single(f32::MAX));
    gives("mul.rp.f64", "ddd", &[1, 1], 1);
    gives("mul.ftz.f32", "rrr", &[single(-1e-20), single(1e-20)], single(-0.0));
    gives("fma.rn.sat.f32", "rrrr", &[single(2.0); 3], single(1.0));
    gives("min.f32", "rrr", &[single(f32::NAN), single(2.0)], single(2.0));
    gives("min.f32", "rrr", &[single(0.0), single(-0.0)], single(-0.0));
    gives("max.NaN.f32", "rrr", &[single(f32::NAN), single(2.0)], 0x7fff_ffff);
    gives("copysign.f32", "rrr", &[single(-1.0), single(2.0)], single(-2.0));
    gives("add.f16x2", "rrr", &[0x3c00_6800, 0x3c00_3c00], 0x4000_6800);
    // The product has 22 bits, of which the sum keeps the last.
    gives("fma.rn.f16", "hhhh", &[0x3c01, 0x3c01, 0xbc02], 0x0010);
    gives("fma.rn.relu.bf16x2", "rrrr", &[0x3f80_bf80, 0x4000_4000, 0], 0x4000_0000);
    gives("setp.ltu.f32", "prr", &[single(f32::NAN), 0], 1);
    gives("setp.ne.f32", "prr", &[single(f32::NAN), 0], 0);
    gives("setp.lo.and.u16", "phhp", &[1, 0xffff, 1], 1);
    gives("set.gt.f16x2.f16x2", "rrr", &[0x4000_0000, 0x3c00_3c00], 0x3c00_0000);
    gives("set.eq.u32.f32", "rrr", &[0, single(-0.0)], 0xffff_ffff);
    gives("testp.subnormal.f32", "pr", &[1], 1);
}

/// Mostly of a few magnitudes, so that sums cancel and comparisons tie.
fn operands(random: &mut Pcg64Mcg) -> [u64; 4] {
    [(); 4].map(|()| match random.random_range(0..6) {
        0 => random.random_range(0..70),
        1 => single([f32::NAN, f32::INFINITY, -0.0, 1.0, f32::MAX][random.random_range(0..5)]),
        2 => single(random.random_range(-4.0..4.0)),
        3 => random.random_range(-4.0..4.0f64).to_bits(),
        _ => random.random(),
    })
}

#[test]
fn the_vector_forms_agree_with_the_general_ones() {
    let mut random = Pcg64Mcg::seed_from_u64(1);
    let rows: Vec<_> = (0..1000).map(|_| operands(&mut random)).collect();
    let for_each_width = "mov.b:xx add.s:xxx sub.s:xxx neg.s:xx mul.lo.s:xxx mad.lo.s:xxxx min.s:xxx max.s:xxx and.b:xxx \
        or.b:xxx xor.b:xxx not.b:xx shl.b:xxr shr.u:xxr shr.s:xxr add.f:xxx sub.f:xxx mul.f:xxx div.rn.f:xxx rcp.rn.f:xx \
        fma.rn.f:xxxx neg.f:xx abs.f:xx selp.b:xxxp setp.le.s:pxx setp.gt.u:pxx setp.ne.b:pxx setp.geu.f:pxx setp.ne.f:pxx";
    let sized = for_each_width.split_whitespace().flat_map(|form| {
        [("32:", "r"), ("64:", "d")].map(|(bits, letter)| {
            let (name, widths) = form.split_once(':').unwrap();
            format!("{name}{bits}{}", widths.replace('x', letter))
        })
    });
    let others = "mul.wide.s32:drr mul.wide.u32:drr mad.wide.s32:drrd mad.wide.u32:drrd cvt.s64.s32:dr cvt.u64.u32:dr \
        cvt.u32.u64:rd cvt.f64.f32:dr cvt.rn.f32.f64:rd cvt.rn.f32.s32:rr cvt.sat.f32.f32:rr fma.rm.f32:rrrr \
        cvt.rn.f32.u32:rr cvt.rn.f32.u16:rh cvt.rzi.s32.f32:rr cvt.rzi.u32.f32:rr \
        and.pred:ppp or.pred:ppp xor.pred:ppp not.pred:pp";
    for form in sized.chain(others.split_whitespace().map(String::from)) {
        let (instruction, widths) = form.split_once(':').unwrap();
        let is_float =
            instruction.split('.').find(|part| part.ends_with(['2', '4'])).is_some_and(|kind| kind.starts_with('f'));
        let is_nan =
            |bits| is_float && if widths.starts_with('d') { Format::F64 } else { Format::F32 }.decode(bits).is_nan();
        let [vector, general] = [false, true].map(|is_general| {
            WITHOUT_VECTORS.set(is_general);
            evaluate(instruction, widths, &rows)
        });
        for ((row, vector), general) in rows.iter().zip(vector).zip(general) {
            assert!(
                vector == general || is_nan(vector) && is_nan(general),
                "{instruction} {row:x?}: {vector:x}, {general:x}"
            );
        }
    }
}

#[test]
fn directed_roundings_lie_on_either_side_of_the_exact_result() {
    let mut random = Pcg64Mcg::seed_from_u64(2);
    for _ in 0..20_000 {
        let [a, b] =
            [(); 2].map(|()| f64::from(random.random_range(0.5..4f32)) * 2f64.powi(random.random_range(-12..12)));
        let modes = [Rounding::Down, Rounding::Up];
        // Each of these is exact in f64, or too far from any f32 for its own rounding to matter.
        for (exact, [low, high]) in [
            (a - b, modes.map(|mode| Format::F32.add(a, -b, mode))),
            (a * -b, modes.map(|mode| Format::F32.multiply(a, -b, mode))),
            (a / b, modes.map(|mode| Format::F32.divide(a, b, mode))),
            (a.sqrt(), modes.map(|mode| Format::F32.square_root(a, mode))),
        ] {
            let next = if low == exact { low } else { (low as f32).next_up().into() };
            assert!(low <= exact && exact <= high && high == next, "{a} and {b}: {low}, {exact}, {high}");
        }
        assert_eq!(Format::F64.square_root(a, Rounding::Nearest), a.sqrt());
        assert_eq!(Format::F16.round(a, Rounding::Nearest), half::f16::from_f32(a as f32).to_f64());
    }
}

#[test]
fn approximate_instructions_err_up_to_their_bounds_and_repeat() {
    let rows: Vec<_> = (1..=1000).map(|step| [single(step as f32 / 331.0), 0, 0, 0]).collect();
    let functions = [
        ("tanh", f64::tanh as fn(f64) -> f64, -11f64),
        ("ex2", f64::exp2, -22.0),
        ("rcp", f64::recip, -23.0),
        ("rsqrt", |x| x.powf(-0.5), -22.9),
    ];
    for (name, exact, bound) in functions {
        let instruction = format!("{name}.approx.f32");
        let found = evaluate(&instruction, "rr", &rows);
        let error = |(row, &found): (&[u64; 4], _)| Format::F32.decode(found) / exact(Format::F32.decode(row[0])) - 1.0;
        let errors: Vec<f64> = rows.iter().zip(&found).map(|pair| error(pair) / bound.exp2()).collect();
        assert!(errors.iter().all(|error| error.abs() <= 1.0), "{name}");
        assert!(errors.iter().any(|&error| error > 0.75) && errors.iter().any(|&error| error < -0.75), "{name}");
        assert_eq!(found, evaluate(&instruction, "rr", &rows));
    }
    gives("ex2.approx.ftz.f32", "rr", &[single(-3.0)], single(0.125));
    gives("div.approx.f32", "rrr", &[single(1e38), single(1e38)], 0);
}

#[test]
fn an_unknown_instruction_or_modifier_is_named_once_it_is_reached() {
    for instruction in ["tcgen05.fence::before_thread_sync", "add.weird.s32 %r1, %r0, 1"] {
        let run = |guard: &str| {
            let body = format!(".file 1 \"/a/b.cu\"\n.loc 1 7 1\nsetp.eq.u32 %p1, %r0, 99; {guard} {instruction};");
            Bench::new(1, 1).with(&[0]).with(&[0]).run(&Module::parse(&kernel_text(&body)).unwrap(), "test").fault
        };
        let fault = run("").unwrap();
        let name = instruction.split(' ').next().unwrap();
        assert_eq!(fault.kind, FaultKind::Unsupported);
        assert!(fault.message.contains(&format!("`{name}`")) && fault.message.ends_with("at b.cu:7"), "{fault}");
        assert_eq!(run("@%p1"), None);
    }
}
