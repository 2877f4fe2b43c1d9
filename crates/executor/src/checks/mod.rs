//! What the checks beyond bounds and alignment need: which accesses are ordered, and where pointers came from.

mod order;
mod provenance;
mod races;

pub use order::{Clock, Knowledge, WarpOrder};
pub use provenance::{Provenance, Provenances};
pub use races::{Finding, Races, Shadow};
