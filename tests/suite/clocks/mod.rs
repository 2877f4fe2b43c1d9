//! Clocks and ceilings.
