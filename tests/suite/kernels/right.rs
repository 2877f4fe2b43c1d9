//! Right kernels raise no false alarm. These files are also the fixtures of contract version 1: never edit them.

use std::path::Path;

use lltm::unstable::{
    cell::op::{Recipe, Values},
    cell::{Cell, Dtype, Settings, Shape, cuda::Source},
    check::{Passes, Rigour},
};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::support::target;

fn passes_every_seed(name: &str, seeds: u64) {
    let source = Source::read(&Path::new("tests/fixtures/kernels").join(name)).unwrap();
    let cell = Cell::cuda(target(true), &source, &Settings::default()).unwrap();
    for seed in 0..seeds {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let [batch, features, state] = [1..6, 0..40, 1..13].map(|sizes| random.random_range(sizes));
        let shape = Shape::new(batch, features, state).over((seed % 7 == 6).then_some(3));
        let dtype = if random.random() { Dtype::F32 } else { Dtype::F64 };
        let rigour = if seed % 10 == 0 { Rigour::Full } else { Rigour::Once };
        let values = [Values::Normal, Values::Tiny, Values::Huge, Values::Saturating][random.random_range(0..4)];
        let recipe = Recipe { values, ..Recipe::new(shape, dtype, rigour) };
        let passed = recipe.trial(seed, Passes::Both).unwrap().run(&cell);
        assert_eq!(passed.unwrap_or_else(|cause| panic!("seed {seed}, {recipe}: {cause}")).agreements.len(), 7);
    }
}

#[test]
fn one_thread_for_each_element() {
    passes_every_seed("per-element-v1.cu", 100);
}

#[test]
fn warp_reductions() {
    passes_every_seed("warp-reduction-v1.cu", 100);
}

#[test]
fn atomics() {
    passes_every_seed("atomics-v1.cu", 100);
}

#[test]
fn the_first_starter() {
    passes_every_seed("starter-v1.cu", 20);
}
