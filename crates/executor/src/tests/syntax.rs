//! The forms of PTX that people write by hand, and modules that were compiled apart.

use super::{Bench, kernel_text};
use crate::Module;

fn result_of(module: &Module) -> Vec<u32> {
    Bench::new(1, 1).with(&[1_u32, 2, 3, 4]).with(&[0_u32; 4]).result(module, "test")
}

#[test]
fn vectors_of_registers() {
    let body = ".reg .v4 .u32 all, copy; .reg .b128 wide;
        ld.v4.u32 all, [%in]; mov.v4.u32 copy, all; add.u32 copy.x, all.w, all.g; st.v4.u32 [%in], copy;
        ld.b128 wide, [%in]; mov.b128 {%d1, %d2}, wide; st.v2.b64 [%out], {%d2, %d1};";
    assert_eq!(result_of(&Module::parse(&kernel_text(body)).unwrap()), [3, 4, 6, 2]);
}

#[test]
fn parameters_in_registers_and_a_variable_in_a_function() {
    let count = ".func (.reg .u32 total) count(.reg .u32 added) {
        .global .u32 sum = 10; ld.global.u32 total, [sum]; add.u32 total, total, added; st.global.u32 [sum], total; ret; }";
    let text = kernel_text("call (%r1), count, (5); call (%r2), count, (%r1); st.v2.u32 [%out], {%r1, %r2};");
    assert_eq!(
        result_of(&Module::parse(&text.replace(".visible", &format!("{count} .visible"))).unwrap()),
        [15, 30, 0, 0]
    );
}

#[test]
fn linked_modules_share_only_what_they_export() {
    let declarations =
        ".extern .global .u32 exported; .global .u32 private = 1; .extern .func (.param .u32 value) get();";
    let body = ".param .u32 got; call (got), get, (); ld.param.u32 %r1, [got];
        ld.global.u32 %r2, [private]; ld.global.u32 %r3, [exported]; st.v4.u32 [%out], {%r1, %r2, %r3, 0};";
    let caller = kernel_text(body).replace(".visible", &format!("{declarations} .visible"));
    let callee = ".version 8.0 .target sm_90 .visible .global .u32 exported = 3; .global .u32 private = 2;
        .visible .func (.param .u32 value) get() { .reg .u32 r; ld.global.u32 r, [private]; st.param.u32 [value], r; ret; }";
    assert_eq!(result_of(&Module::link(&[caller, callee.into()]).unwrap()), [2, 1, 3, 0]);
}
