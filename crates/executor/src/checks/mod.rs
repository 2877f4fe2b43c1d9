//! What the checks beyond bounds and alignment need: which accesses are ordered, and where pointers came from.

mod order;
mod provenance;
mod races;
mod site;

pub use order::{Clock, Knowledge, WarpOrder};
pub use provenance::{Provenance, Provenances};
pub use races::{Finding, Races, Shadow, WarpAccess};
pub use site::{Access, Scope, Site};
