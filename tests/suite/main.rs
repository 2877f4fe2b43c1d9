//! Every test, in one binary: it links once, and travels to a GPU host as one file.

mod models;
mod results;
mod support;
