//! Names the two forms of the library.

fn main() {
    // Its calls to its own functions must not reach another copy, and its threads outlive any `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-Bsymbolic,-z,nodelete");
    // Cargo has no directive for an example that is a library. The linker takes the last soname that it is given.
    println!("cargo::rustc-link-arg=-Wl,-soname,libcuda.so");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
