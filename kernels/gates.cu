// Gates only: cuBLAS does the matrix products, and one pointwise kernel does the rest of each pass,
// as in PyTorch's tutorial. Over `naive` it gains cuBLAS's products, which win at large shapes.
// At small ones it is bound by its launches: three for each pass.
#include "lltm.h"

LLTM_CONTRACT(3);

#include "gates.cuh"
#include "gates-only.cuh"
