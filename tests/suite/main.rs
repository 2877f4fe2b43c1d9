//! Every test, in one binary: it links once, and travels to a GPU host as one file.

mod cell;
mod clocks;
mod commands;
mod emulate;
mod extension;
mod gpu;
mod kernels;
mod layout;
mod models;
mod modules;
mod results;
mod support;
mod tune;
