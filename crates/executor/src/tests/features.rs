//! Right kernels of every kind, compiled by nvcc, with all checks on.

use half::f16;

use super::{Bench, compiled};

const FIXTURE: &str = "features.cu";

#[test]
fn recursion_pointers_to_functions_and_every_state_space() {
    let module = compiled(FIXTURE);
    let found: Vec<i32> = Bench::new(1, 8).with_output::<i32>(8).result(&module, "calls");
    assert_eq!(found, [2000, 2199, 2701, 1997, 2103, 2495, 2008, 2393]);
    assert_eq!(module.variable("thousands").map(|range| range.count()), Some(8));
}

#[test]
fn printf_formats_as_c_does() {
    let module = compiled(FIXTURE);
    let outcome = Bench::new(1, 4).with(&[0]).run(&module, "prints");
    assert_eq!(String::from_utf8(outcome.printed).unwrap(), "-3| 1.50|text|10000000000|c|%|  7\n");
}

#[test]
fn the_maths_library_keeps_its_accuracy() {
    let module = compiled(FIXTURE);
    let inputs: Vec<f64> = (0..256).map(|step| f64::from((step as f32 - 127.3) / 9.0)).collect();
    let found: Vec<f64> = Bench::new(1, 256).with(&inputs).with_output::<f64>(12 * 256).result(&module, "maths");
    for (x, found) in inputs.into_iter().zip(found.chunks(12)) {
        let doubles = [x.exp(), x.abs().ln(), (x * 1e10).sin(), x.tanh(), x.abs().powf(x), x.abs().sqrt().recip()];
        let singles = [x.exp(), x.abs().ln(), (x * 1_048_576.0).sin(), x.tanh(), x.exp_m1(), x.cbrt()];
        let expected = doubles
            .map(|value| (value, f64::EPSILON))
            .into_iter()
            .chain(singles.map(|value| (value, f32::EPSILON.into())));
        for (index, (found, (exact, epsilon))) in found.iter().zip(expected).enumerate() {
            assert!((found / exact - 1.0).abs() <= 3.0 * epsilon, "function {index} at {x}: {found}, not {exact}");
        }
    }
}

#[test]
fn shuffles_votes_matches_and_reductions() {
    let module = compiled(FIXTURE);
    let found: Vec<u32> = Bench::new(1, 32).with_output::<u32>(320).result(&module, "warps");
    assert_eq!(found[120..130], [9, 15, 13, 0x4924_9249, 0xf000, 120, 39, 5, 15, 0x1111_1111]);
    assert_eq!(found[170..180], [17, 20, 17, 0x4924_9249, 0xf_0000, 376, 1016, 5, 23, 0]);
}

#[test]
fn packed_halves() {
    let module = compiled(FIXTURE);
    let bits = |values: &[f32]| values.iter().map(|&value| f16::from_f32(value).to_bits()).collect::<Vec<_>>();
    let found: Vec<u16> = Bench::new(1, 2).with(&bits(&[1.0, 0.5, 3.0, -4.0])).with(&[0u32]).result(&module, "halves");
    assert_eq!(found, bits(&[18.0, 9.25]));
}

#[test]
fn tensor_cores_multiply_matrices() {
    let module = compiled(FIXTURE);
    let matrix = |seed: usize| (0..256).map(|index| (index * seed % 23) as f32 - 11.0).collect::<Vec<_>>();
    let a = matrix(5);
    let b = matrix(7);
    let expected: Vec<f32> =
        (0..256).map(|at| (0..16).map(|k| a[at / 16 * 16 + k] * b[at % 16 * 16 + k]).sum()).collect();
    let [a, b] =
        [a, b].map(|matrix| matrix.into_iter().map(|value| f16::from_f32(value).to_bits()).collect::<Vec<_>>());
    for kernel in ["with_wmma", "with_tf32", "with_mma"] {
        assert_eq!(
            Bench::new(1, 32).with(&a).with(&b).with_output::<f32>(256).result::<f32>(&module, kernel),
            expected,
            "{kernel}"
        );
    }
}

#[test]
fn every_way_to_synchronise_raises_no_alarm() {
    let module = compiled(FIXTURE);
    for way in ["last_block", "locked", "chained", "grid", "cluster", "named_barrier", "mbarrier", "pipeline"] {
        let mut bench = Bench::new(16, 64).with(&[0i32; 1024]).with(&[0i32]);
        bench.launch.cooperative = way == "grid";
        bench.launch.cluster[0] = if way == "cluster" { 4 } else { 1 };
        assert_eq!(bench.result::<i32>(&module, &format!("{way}_sum")), [1023 * 1024 / 2], "{way}");
    }
}
