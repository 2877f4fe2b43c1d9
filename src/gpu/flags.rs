//! Compiler flags for kernels. build.rs includes this file, so that built-in and users' kernels are compiled alike.

pub const NVCC: &[&str] = &["-std=c++17", "-O3", "-lineinfo"];

pub const EMULATED: &[&str] = &[
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-gdwarf-4",
    "-g1",
    "-fvisibility=hidden",
    "-fno-gnu-unique",
    "-fno-strict-aliasing",
    // Integers wrap, as on the device.
    "-fwrapv",
    // Without this, GCC 12 calls a null initialiser for thread-local arrays.
    "-fno-extern-tls-init",
    "-fstack-clash-protection",
    "-U_FORTIFY_SOURCE",
    "-Werror=return-type",
    "-include",
    "cuda_runtime.h",
];

pub const UNCHECKED: &[&str] = &["-O2"];

/// For compiling only: linking with them would bring in the sanitizers' own runtimes.
pub const CHECKED: &[&str] = &[
    "-O1",
    "-fsanitize=thread,alignment,bounds",
    "--param=tsan-instrument-func-entry-exit=0",
    // These would add accesses that the source does not make, or blur their lines.
    "-fno-tree-loop-im",
    "-fno-tree-loop-distribute-patterns",
    "-fno-tree-sink",
];
