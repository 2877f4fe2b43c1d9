//! Kernel files as users have them, and the errors in them.

use std::fs;

use super::{
    Kernel, PER_ELEMENT, STARTER, nvcc,
    wrong::{NEW_H, SMALL},
};
use crate::support::{bench, expect};

fn check(kernel: &Kernel) -> assert_cmd::Command {
    kernel.command(&format!("check --emulate --threads 1 {SMALL}"))
}

#[test]
fn a_new_kernel_passes_and_is_timed() {
    let kernel = Kernel::named("my.cu", "mine".into());
    expect(bench("new-kernel").arg(&kernel.path), 2, &["it exists", "--force"]);
    assert_eq!(fs::read_to_string(&kernel.path).unwrap(), "mine");
    expect(bench("new-kernel --force").arg(&kernel.path), 0, &["Wrote"]);
    expect(&mut check(&kernel), 0, &["my.cu: Ok (1 case on the emulator"]);
    let timed = expect(&mut kernel.command(&format!("cuda --emulate --threads 1 -r 2 {SMALL}")), 0, &["Forward: "]);
    assert!(timed.stdout.ends_with("(emulated on CPU, not GPU time)\n"));
}

#[test]
fn an_awkward_path_with_crlf_and_a_byte_order_mark() {
    let text = fs::read_to_string(STARTER).unwrap().replace(NEW_H, "a.new_h[-1] = 0; // FAULT").replace('\n', "\r\n");
    let kernel = Kernel::named("a folder/it's \"my\" $kernel é.cu", format!("\u{feff}{text}"));
    let phrases = ["before the start of `new_h`", &kernel.place("// FAULT")];
    kernel.replays(&expect(&mut check(&kernel), 1, &phrases), &phrases);
}

#[test]
fn a_latin_1_byte_in_a_comment() {
    let kernel = Kernel::starter(&[]);
    fs::write(&kernel.path, [b"// 5 \xb5s\n", kernel.text.as_bytes()].concat()).unwrap();
    kernel.passes(SMALL, &[]);
}

#[test]
fn a_file_that_includes_itself_gets_the_error() {
    let Some(_) = nvcc() else { return };
    let kernel = Kernel::named("my.cu", format!("#include \"my.cu\"\n{}", fs::read_to_string(PER_ELEMENT).unwrap()));
    let found = expect(&mut check(&kernel), 2, &["error: #include nested depth"]);
    assert!(!found.stderr.contains("included from"), "{}", found.stderr);
}

#[test]
fn a_compiler_error_has_the_users_line() {
    let kernel = Kernel::starter(&[(NEW_H, "a.new_h[0] = misspelt;")]);
    expect(&mut check(&kernel), 2, &["does not compile", &kernel.compiler_place("misspelt"), "misspelt"]);
}

#[test]
fn a_host_function_is_refused() {
    let kernel = Kernel::starter(&[("__device__ __forceinline__ T sigmoid", "T sigmoid")]);
    expect(
        &mut check(&kernel),
        2,
        &["does not compile", &kernel.compiler_place("sigmoid(i + bias"), "__host__ function"],
    );
}

#[test]
fn a_missing_entry_point_is_named() {
    let undeclared = Kernel::starter(&[("LLTM_FORWARD(forward_fused,", "IGNORED(forward_fused,")]);
    expect(&mut check(&undeclared), 2, &["my.cu: no forward entry point; add LLTM_FORWARD"]);
    let undefined = Kernel::starter(&[("void forward_fused(", "void renamed(")]);
    expect(
        &mut check(&undefined),
        2,
        &["forward_fused", "undefined", &undefined.compiler_place("LLTM_FORWARD(forward_fused")],
    );
    let hidden = Kernel::starter(&[("LLTM_BACKWARD(backward_products,", "#if 0\nLLTM_BACKWARD(backward_products,")]);
    fs::write(&hidden.path, format!("{}#endif\n", hidden.text)).unwrap();
    expect(&mut check(&hidden), 2, &["the entry point backward_products_f32 is missing"]);
}

#[test]
fn bad_declarations_have_their_line() {
    for (old, new, cause) in [
        ("LLTM_CONTRACT(1)", "LLTM_CONTRACT(4)", "LLTM_CONTRACT: this lltm-bench knows version 3, not 4"),
        ("FORWARD_ROWS, 4,", "FORWARD_ROWS, four,", "LLTM_PARAM: `four` is not a whole number"),
        (
            "grid(ceil_div(batch * state,",
            "grid(ceil_div(rows * state,",
            "LLTM_BACKWARD: `rows` is neither a number nor",
        ),
    ] {
        let kernel = Kernel::starter(&[(old, new)]);
        expect(&mut check(&kernel), 2, &[&format!("{}: {cause}", kernel.place(new))]);
    }
}

#[test]
fn a_file_that_is_no_kernel_is_refused() {
    let kernel = Kernel::named("my.cu", " ".repeat((1 << 20) + 1));
    expect(&mut check(&kernel), 2, &["my.cu: larger than the limit of 1 MiB"]);
    fs::write(&kernel.path, b"\xff\xfeL\0").unwrap();
    expect(&mut check(&kernel), 2, &["my.cu: not UTF-8"]);
    fs::remove_file(&kernel.path).unwrap();
    expect(&mut check(&kernel), 2, &["my.cu: No such file"]);
}
