//! The LLTM's side of each run: which implementations it has, and which cases they meet. Nothing here prints.

mod checking;
mod choice;
mod counting;
mod differences;
mod machine;
mod pair;
mod sweep;
mod tuned;
mod user;

pub use checking::{Check, Checked, try_kernels};
pub use choice::{BuiltIn, Choice, Emulation};
pub use counting::{Counted, Counting};
pub use differences::GradientCheck;
pub use machine::{Machine, Numbers};
pub use sweep::Sweep;
pub use user::{Request, UserCode};

use crate::cell::Shape;

pub const DEFAULT_SHAPE: Shape = Shape::new(16, 32, 128);
