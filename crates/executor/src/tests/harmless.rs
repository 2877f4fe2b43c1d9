//! One rule decides what is harmless, whichever compiler wrote the kernel.

use super::{Bench, compiled};
use crate::FaultKind;

#[test]
fn values_that_are_dropped_or_checked_again_are_no_finding() {
    let module = compiled("harmless.cu");
    assert_eq!(Bench::new(4, 64).with(&[0]).with(&[0]).result::<i32>(&module, "swaps_from_a_plain_read"), [255]);
    let updated = Bench::new(1, 128).with(&[0]).with(&[3; 16]).result::<i32>(&module, "spare_threads_repeat_an_update");
    assert_eq!([updated[0], updated[15]], [12, 106]);
    let stored = Bench::new(1, 64).with(&Vec::from_iter(0..16)).with_output::<i32>(64);
    assert_eq!(stored.result::<i32>(&module, "spare_threads_repeat_a_store")[..2], [15, 14]);
}

#[test]
fn an_unset_row_of_a_factor_spoils_only_its_row_of_the_product() {
    let module = compiled("harmless.cu");
    let from = |first: i32| Bench::new(1, 32).with(&[first]).with_output::<f32>(32);
    assert_eq!(from(0).result::<f32>(&module, "multiplies_a_ragged_tile"), [32.0; 32]);
    let spoiled = from(16).run(&module, "multiplies_a_ragged_tile").survived;
    assert_eq!(Vec::from_iter(spoiled.iter().map(|fault| fault.kind)), [FaultKind::Uninitialised]);
}

#[test]
fn a_branch_between_computations_is_no_use_but_its_result_is_poison() {
    let module = compiled("harmless.cu");
    let storing = |count: i32| Bench::new(1, 32).with(&[count]).with_output::<f32>(32);
    assert_eq!(storing(16).result::<f32>(&module, "chooses_a_constant")[15], 1.0);
    let [fault] = &storing(17).run(&module, "chooses_a_constant").survived[..] else { panic!("not one finding") };
    assert!(fault.message.contains("is stored to global memory"), "{fault}");
}
