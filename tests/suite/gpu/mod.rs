//! The path that a card takes. With no card, these run on the virtual GPU.

mod driver;
