//! The user's Python, in a worker: a module as an implementation, and a reference as an op.

mod exchange;
mod exported;
mod idle;
mod interpreter;
mod module;
mod orders;
mod run_queue;
mod sample;
mod session;
mod timed;
mod user_op;
mod variation;

pub use exported::Exported;
pub use idle::IdleWorker;
pub use module::Module;
pub use orders::Entry;
pub use session::Setup;
pub use user_op::UserOp;
pub use variation::Variation;
