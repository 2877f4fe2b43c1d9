//! The cell's commands, as a user runs them.

mod eval;
mod refusals;
mod timing;
