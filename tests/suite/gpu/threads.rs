//! Two threads on one GPU.
#![allow(unsafe_code)]

use std::thread;

use lltm::{
    Error,
    unstable::gpu::{self, LaunchConfig, Method, Module, Target, Timer},
};

use crate::support::{alone, on_gpu};

const TARGET: Target = Target::Gpu(0);

#[test]
fn waiting_during_another_threads_capture_is_no_kernels_fault() {
    if !on_gpu() || !alone() {
        return;
    }
    let mut timer = Timer::new(TARGET, Method::Graph).unwrap();
    timer.start(false).unwrap();
    let waited = thread::spawn(|| gpu::synchronize(TARGET.device())).join().unwrap();
    assert!(matches!(&waited, Err(Error::NotJudged(cause)) if cause.contains("CAPTURE")), "{waited:?}");
    drop(timer);
    assert_eq!(gpu::known_fault(TARGET.device()), None);
}

#[test]
fn a_small_launch_does_not_take_shared_memory_from_a_large_one() {
    if !on_gpu() {
        return;
    }
    let ptx = c".version 6.3\n.target sm_50\n.address_size 64\n.visible .entry idle(.param .u32 unused)\n{\nret;\n}\n";
    // SAFETY: the image is PTX that ends with a zero.
    let kernel = unsafe { Module::load(TARGET, ptx.to_bytes_with_nul()) }.unwrap().function("idle").unwrap();
    let launch = |shared_mem_bytes| {
        let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes };
        // SAFETY: its one parameter is a u32, and it touches no memory.
        unsafe { kernel.try_launch(config, lltm::unstable::gpu::Cooperation::None, &0_u32) }.unwrap()
    };
    thread::scope(|scope| {
        for bytes in [30 << 10, 60 << 10] {
            scope.spawn(move || (0..5000).try_for_each(|_| launch(bytes)).unwrap());
        }
    });
    assert!(launch(1 << 20).unwrap_err().to_string().contains("shared memory"));
}
