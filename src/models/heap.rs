//! Keeps freed tensors' memory in the process.
#![allow(unsafe_code)]

/// By default glibc returns the top of the heap to the kernel, and the next run faults it in again. How
/// much depends on where small objects happen to lie: 9,000 to 21,000 pages a run for ResNet-18 on one image.
///
/// Call this before starting threads. It affects the whole process.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // Setting the first stops glibc adapting the second, so that is set to the most it would have reached.
    for (setting, bytes) in [(libc::M_TRIM_THRESHOLD, -1), (libc::M_MMAP_THRESHOLD, 32 << 20)] {
        // SAFETY: mallopt takes no pointers and locks the heap; a value that it refuses changes nothing.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
