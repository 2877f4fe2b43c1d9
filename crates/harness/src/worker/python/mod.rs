//! The user's Python, in a worker: a module as an implementation, and a reference as an op.

mod exchange;
mod exported;
mod interpreter;
mod module;
mod orders;
mod run_queue;
mod sample;
mod session;
mod standby;
mod user_op;

pub use exported::Exported;
pub use module::Module;
pub use orders::Entry;
pub use session::Setup;
pub use standby::Standby;
pub use user_op::{UserOp, Variation};
