//! Decodes a kernel once into closures over 32 lanes, and runs it.

mod access;
mod address_space;
mod barriers;
mod calls;
mod context;
mod decoder;
mod flow;
mod grid;
mod instructions;
mod link;
mod printf;
mod program;
mod registers;
mod rounding;
mod rows;
mod special;
mod tensor_core;
mod warp;

pub use address_space::function_address;
pub use context::abandon_launches;
pub use grid::run;
pub use link::link;
pub use program::Program;
#[cfg(test)]
pub use rounding::{Format, Rounding};
