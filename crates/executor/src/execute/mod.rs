//! Decodes a kernel once into closures over 32 lanes, and runs it.

mod access;
mod address_space;
mod barriers;
mod calls;
mod context;
mod decoder;
mod device_heap;
mod findings;
mod flow;
mod instructions;
mod judging;
mod link;
mod poisoning;
mod printf;
mod probe;
mod program;
mod registers;
mod reports;
mod resident;
mod rounding;
mod rows;
mod schedule;
mod special;
mod tensor_core;
mod tracing;
mod warp;

pub use address_space::function_address;
pub use context::abandon_launches;
pub use link::link;
pub use probe::busy_blocks;
pub use program::Program;
#[cfg(test)]
pub use rounding::{Format, Rounding};
pub use schedule::run;
