//! The library under the soname `libcuda.so`, for a program that loads it for itself.
//!
//! cudarc then finds it, while libtorch, which asks for `libcuda.so.1`, still sees no driver.

use lltm_driver as _;
