//! The cell as a library, from Rust and from PyTorch.
