//! The LLTM recurrent cell for [`tch`], fused for the CPU and for CUDA.
//!
//! [`Lltm`] is a trainable layer for one step or a whole sequence. With [`Error`] and [`Result`], it
//! is all of the stable API.
//!
//! ```
//! use tch::{Device, Kind, Tensor, nn};
//!
//! let store = nn::VarStore::new(Device::Cpu);
//! let layer = lltm::Lltm::new(store.root() / "lltm", 32, 128)?;
//! let (old_h, old_cell) = layer.zero_state(16)?;
//! let sequence = Tensor::randn([10, 16, 32], (Kind::Float, Device::Cpu));
//! let (new_h, new_cell) = layer.forward(&sequence, &old_h, &old_cell)?;
//! assert_eq!((new_h.size(), new_cell.size()), (vec![10, 16, 128], vec![16, 128]));
//! new_h.sum(None).backward();
//! # Ok::<(), lltm::Error>(())
//! ```
//!
//! # Linking
//!
//! A program must find libtorch when it starts. Put this in its `build.rs`:
//!
//! ```no_run
//! let libtorch = std::env::var("DEP_LLTM_LIBTORCH_LIB").expect("lltm-bench is a direct dependency");
//! println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
//! ```
//!
//! # Features
//!
//! `cli`, which is on by default, is the `lltm-bench` program. [`Lltm`] does not need it.
//!
//! # From PyTorch
//!
//! The crate also builds `liblltm.so`, which `torch.ops.load_library` turns into `torch.ops.lltm.cell`.
//! `docs/reference/library.md` in the package covers that, and what a build needs.

mod cell;
#[cfg(feature = "cli")]
mod cli;
mod layer;
#[cfg(feature = "cli")]
mod models;
#[cfg(feature = "cli")]
mod run;

pub use layer::Lltm;
pub use lltm_harness::{Error, Result};
#[cfg(feature = "cli")]
use lltm_harness::{bench, check, host, memory, runner, tensors, timing, tune, worker};
use lltm_harness::{expression, gpu, interrupt, op, torch};
#[cfg(feature = "cli")]
use lltm_results as report;
use lltm_system::files;

/// The insides of the `lltm-bench` program, for its own tests and benchmarks. Any release may change them.
#[doc(hidden)]
pub mod unstable {
    macro_rules! expose {
        ($($name:ident),*) => { $(pub mod $name { pub use crate::$name::*; })* };
    }
    expose!(cell, files, gpu, op, torch);
    #[cfg(feature = "cli")]
    expose!(bench, check, cli, interrupt, memory, models, report, tensors, timing, tune, worker);
}
