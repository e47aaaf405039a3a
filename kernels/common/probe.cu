// Raises the flag, which shows that a kernel compiles for this card and runs on it.
//
// Launch: one warp.

#include "common/base.cuh"

__global__ void probe(int* flag) { raise_flag(flag); }
