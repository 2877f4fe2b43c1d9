//! What one thread computes. It takes addresses and sizes, and needs neither tch nor the rest of the crate, so that
//! `scripts/test-arm` can build and test it alone.

pub mod batch_lanes;
pub mod dot;
pub mod gates;
pub mod gemm;
mod maths;
pub mod matrix;
pub mod operands;
pub mod panels;
pub mod prefetch;
pub mod scratch;
pub mod simd;
pub mod stored;
pub mod sums;
#[cfg(test)]
mod testing;
mod transpose;
