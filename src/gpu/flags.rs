//! Compiler flags for kernels. build.rs includes this file, so that built-in and users' kernels are compiled alike.

pub const NVCC: &[&str] = &["-std=c++17", "-O3", "-lineinfo"];
