// Many states: a block takes a tile of up to `Together` tasks that share a model, and a step is a
// matrix product. Between products each task has a thread group, which share its states.
//
// The matrices are padded with zeros to `Width`, a multiple of 32. `Exact` makes the products on
// float64 tensor cores.

#pragma once

#include "common/block.cuh"
#include "common/tensor_cores64.cuh"
#include "common/workspace.cuh"
#include "hmm/records.cuh"

constexpr int kRowsPerThread = 8;  // of a product, by four columns

// An operand in float64. A float32's bits are only moved, which is far quicker than converting it:
// the left operand comes out 2^896 times too small, and the right as much too large. None may be
// negative or NaN, and a zero on the right counts as 2^-127, which the guard against underflow
// covers.
template <bool Right>
__device__ double widened(double x) {
  return x;
}

template <bool Right>
__device__ double widened(float x) {
  return __longlong_as_double(Uint64(unsigned(__float_as_int(x))) * (1u << 29) +
                              (Right ? Uint64(2 * 896) << 52 : 0));
}

template <typename Real, int Width, int Together, int ThreadGroup, bool Exact>
struct Tile {
  static constexpr int kThreads = Together * ThreadGroup, kGroups = Together / kRowsPerThread;
  static constexpr int kAhead = 64 / sizeof(Real);  // rows of the matrix in flight
  static constexpr int kStride = Width + 4;         // keeps the groups' reads in different banks
  Real *inputs, *outputs;                           // (Together, kStride) each

  __device__ explicit Tile(Real* memory) : inputs(memory), outputs(memory + Together * kStride) {
    for (int at = threadIdx.x; at < Together * kStride; at += kThreads) inputs[at] = 0;
    __syncthreads();
  }

  __device__ static int own_task() { return threadIdx.x / ThreadGroup; }
  __device__ static int rank() { return threadIdx.x % ThreadGroup; }
  __device__ Real* own_input() const { return inputs + own_task() * kStride; }
  __device__ Real* own_output() const { return outputs + own_task() * kStride; }

  // outputs = inputs @ matrix, between two barriers. Tensor cores are handed its transpose.
  __device__ void multiply(const Real* __restrict__ matrix) const {
    __syncthreads();
    if constexpr (Exact) {
      multiply_on_tensor_cores(matrix);
    } else {
      multiply_plainly(matrix);
    }
    __syncthreads();
  }

 private:
  // A warp takes panels of 16 columns, and lane t the entries 4t to 4t + 3 of every 16 summed. A
  // small matrix is shared among as many warps as can be, since the step waits for the last.
  __device__ void multiply_on_tensor_cores(const Real* __restrict__ transpose) const {
    constexpr int kPanels = Width <= 128 ? 1 : 2;
    const Real* own_inputs = inputs + lane_row() * kStride + 4 * lane_column();
#pragma unroll 1
    for (int left = warp_index() * 16 * kPanels; left < Width; left += kThreads / 2 * kPanels) {
      const Real* columns = transpose + Index(left + lane_row()) * Width + 4 * lane_column();
      double sums[kPanels][kGroups][4] = {};
      Vector<Real, 4> ahead[2 * kPanels];
#pragma unroll
      for (int c = 0; c < 2 * kPanels; ++c) ahead[c] = load_vector<4>(columns + 8 * c * Width);
#pragma unroll(kPanels == 1 ? Width / 16 : 1)
      for (int top = 0; top < Width; top += 16) {
        double entries[kPanels][2][4];
#pragma unroll
        for (int c = 0; c < 2 * kPanels; ++c) {
#pragma unroll
          for (int e = 0; e < 4; ++e)
            entries[c / 2][e / 2][e % 2 * 2 + c % 2] = widened<false>(ahead[c][e]);
          ahead[c] = load_vector<4>(columns + 8 * c * Width + min(top + 16, Width - 16));
        }
        Vector<Real, 4> runs[kGroups];
#pragma unroll
        for (int g = 0; g < kGroups; ++g)
          runs[g] = load_vector<4>(own_inputs + 8 * g * kStride + top);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int g = 0; g < kGroups; ++g) {
            const double pair[2] = {widened<true>(runs[g][2 * half]),
                                    widened<true>(runs[g][2 * half + 1])};
#pragma unroll
            for (int p = 0; p < kPanels; ++p) mma(sums[p][g], entries[p][half], pair);
          }
        }
      }
#pragma unroll
      for (int at = 0; at < 4 * kPanels * kGroups; ++at) {
        const int g = at / (4 * kPanels), own = at % (4 * kPanels);
        const int task = 8 * g + 2 * lane_column() + at % 2;
        outputs[task * kStride + left + own / 2 * 8 + lane_row()] = Real(sums[own / 4][g][at % 4]);
      }
    }
  }

  __device__ void multiply_plainly(const Real* __restrict__ matrix) const {
    const int group = threadIdx.x % kGroups;
#pragma unroll 1
    for (int j = threadIdx.x / kGroups * 4; j < Width; j += kThreads / kGroups * 4) {
      Vector<Real, 4> sums[kRowsPerThread] = {}, ahead[kAhead];
#pragma unroll
      for (int k = 0; k < kAhead; ++k) ahead[k] = load_vector<4>(matrix + k * Width + j);
#pragma unroll 1
      for (int top = 0; top < Width; top += kAhead) {
        const Real* following = matrix + Index(top + kAhead < Width ? top + kAhead : 0) * Width + j;
#pragma unroll
        for (int k = 0; k < kAhead; k += 4) {
#pragma unroll
          for (int r = 0; r < kRowsPerThread; ++r) {
            const auto run = load_vector<4>(inputs + (r * kGroups + group) * kStride + top + k);
#pragma unroll
            for (int at = 0; at < 16; ++at)
              sums[r][at % 4] += run[at / 4] * ahead[k + at / 4][at % 4];
          }
#pragma unroll
          for (int e = k; e < k + 4; ++e) ahead[e] = load_vector<4>(following + e * Width);
        }
      }
#pragma unroll
      for (int r = 0; r < kRowsPerThread; ++r) {
        store_vector(outputs + (r * kGroups + group) * kStride + j, sums[r]);
      }
    }
  }
};
