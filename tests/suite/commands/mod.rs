//! The cell's commands, as a user runs them.

mod eval;
mod inputs;
mod outputs;
mod refusals;
mod timing;
