//! Users' kernels, and the checker's defences against wrong ones.
