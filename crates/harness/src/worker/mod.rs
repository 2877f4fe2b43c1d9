//! Child processes, behind which code that may crash or hang is run: candidates, models, peers and users' Python.

mod line;
mod placement;
mod process;
mod protocol;
pub mod python;

pub use line::Line;
pub use process::{Prints, Timeouts, Worker, this_command};
