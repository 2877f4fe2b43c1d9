//! Damaged PTX is an error or runs within its bounds. It never panics.

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_pcg::Pcg64Mcg;

use super::{Bench, kernel_text, ptx_of};
use crate::{FaultKind, Module};

const ODD_WORDS: [&str; 14] =
    ["", "{", "}", "[", "\"", "é", "0", "-1", "99999999999", "18446744073709551615", ".b128", ".v8", "%p1", "_"];

/// A few edits of whole words, which reach further than edits of bytes.
fn mutant(words: &[&str], random: &mut Pcg64Mcg) -> String {
    let mut words = words.to_vec();
    for _ in 0..random.random_range(1..4) {
        let place = random.random_range(0..words.len());
        let class = |word: &str| word.chars().next();
        let alike = (0..50).map(|_| *words.choose(random).unwrap()).find(|word| class(word) == class(words[place]));
        match random.random_range(0..20) {
            0 => words.truncate(place + 1),
            1..5 => words[place] = ODD_WORDS.choose(random).unwrap(),
            _ => words[place] = alike.unwrap_or_default(),
        }
    }
    words.concat()
}

/// Each name, number, modifier and mark.
fn words(text: &str) -> Vec<&str> {
    let is_inner = |byte: u8| byte.is_ascii_alphanumeric() || b"_$".contains(&byte);
    let continues = |a: &u8, b: &u8| (is_inner(*a) || b".%".contains(a)) && is_inner(*b) || b.is_ascii_whitespace();
    text.as_bytes().chunk_by(continues).map(|word| std::str::from_utf8(word).unwrap()).collect()
}

#[test]
fn mutants_of_real_kernels_never_panic() {
    let text = ptx_of("features.cu");
    let text = text[..text.find(".section").unwrap()].replace(|letter: char| !letter.is_ascii(), "");
    let text: String =
        text.split_inclusive('\n').filter(|line| !line.contains(".loc\t") && !line.contains("//")).collect();
    let (head, kernels) = text.split_at(text.find(".visible .entry").unwrap());
    let kernels: Vec<String> = kernels
        .split(".visible")
        .skip(1)
        .filter(|kernel| kernel.len() < 12_000)
        .map(|kernel| format!("{head}{kernel}"))
        .collect();
    let mut random = Pcg64Mcg::seed_from_u64(3);
    let mut refused = 0;
    let mut ran = 0;
    let mut bench = Bench::new(2, 32).with(&[1u32; 1024]).with(&[1u32; 1024]).with(&[1u32; 1024]);
    (bench.launch.options.time_limit, bench.launch.options.profiling, bench.launch.dynamic_shared_bytes) =
        (0.002, crate::Profiling::Ptx, 1024);
    for _ in 0..3000 {
        let text = mutant(&words(kernels.choose(&mut random).unwrap()), &mut random);
        let kernels = Module::parse(&text)
            .and_then(|module| module.kernel_names().filter_map(|name| module.kernel(name)).collect());
        match kernels {
            Err(fault) => {
                assert!(fault.is_limitation() && !fault.message.is_empty(), "{fault}");
                refused += 1;
            }
            Ok::<Vec<_>, _>(kernels) => {
                ran += kernels.iter().filter(|kernel| kernel.run(&bench.launch, &bench.memory).instructions > 0).count()
            }
        }
    }
    assert!(refused > 300 && ran > 300, "{refused} were refused, and {ran} ran");
}

#[test]
fn an_error_names_the_line_and_the_cause() {
    for (body, cause) in [
        ("add.s32 %r1, %r2;", "too few operands"),
        ("add.s32 %r1, %r2, %nothing;", "`%nothing`, which is not declared"),
        ("add.s64 %d1, %r2, 1;", "wrong type"),
        ("bra nowhere;", "declared label"),
        ("mov.u32 %r1, 0x;", "`0x` is not a number"),
        ("ld.param.u64 %d1, [second+8];", "reads past the parameters"),
        (&format!("mov.u32 %r1, {}", "{".repeat(100_000)), "nested too deeply"),
    ] {
        let fault = Module::parse(&kernel_text(body)).and_then(|module| module.kernel("test").unwrap()).err().unwrap();
        assert_eq!(fault.kind, FaultKind::Malformed);
        assert!(fault.message.contains("line 7") && fault.message.contains(cause), "{fault}");
    }
}
