//! What the checks beyond bounds and alignment need: what orders accesses, what memory has seen, and where pointers
//! came from.

mod clock;
mod history;
mod order;
mod poison;
mod provenance;
mod runs;
mod shadow;
mod site;

pub use clock::{Clock, Queue};
pub use history::{Cause, Conflict, History, Judge, PENDING, Record};
pub use lltm_protocol::Access;
pub use order::{Knowledge, Releases, WarpOrder};
pub use poison::{Definedness, Taint};
pub use provenance::{Provenance, Provenances};
pub use runs::{Run, for_each_run};
pub use shadow::{GlobalShadow, Shadow, Visits};
pub use site::{Cache, Engine, Scope, Site};
