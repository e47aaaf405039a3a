// Many states: a block takes a tile of up to `Together` tasks that share a model, and a step is a
// matrix product. Between products each task has a thread group, which share its states.
//
// The matrices are padded with zeros to `Width`, a multiple of 32. `TensorCores` says where the
// products are made.

#pragma once

#include "common/block.cuh"
#include "common/tensor_cores32.cuh"
#include "common/workspace.cuh"
#include "hmm/records.cuh"

constexpr int kRowsPerThread = 8;  // of a product, by four columns

// A lane's part of an operand on tensor cores.
template <typename Real, int N>
struct Operand : SplitTF32<N> {};

template <int N>
struct Operand<double, N> {
  double values[N];

  __device__ void set(int i, double value) { values[i] = value; }
};

// c += a[0] b[0] + a[1] b[1]. The whole warp calls this.
__device__ inline void add_products(double (&c)[4], const Operand<double, 4> (&a)[2],
                                    const Operand<double, 2> (&b)[2]) {
  mma(c, a[0].values, b[0].values), mma(c, a[1].values, b[1].values);
}

// Tensor cores round towards zero, so the sum starts afresh and takes its small terms first.
__device__ inline void add_products(float (&c)[4], const Operand<float, 4> (&a)[2],
                                    const Operand<float, 2> (&b)[2]) {
  float sum[4] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) mma(sum, a[i].low, b[i].high), mma(sum, a[i].high, b[i].low);
  mma(sum, a[0].high, b[0].high), mma(sum, a[1].high, b[1].high);
#pragma unroll
  for (int e = 0; e < 4; ++e) c[e] += sum[e];
}

template <typename Real, int Width, int Together, int ThreadGroup, bool TensorCores>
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
    if constexpr (TensorCores) {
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
      Real sums[kPanels][kGroups][4] = {};
      Vector<Real, 4> ahead[2 * kPanels];
#pragma unroll
      for (int c = 0; c < 2 * kPanels; ++c) ahead[c] = load_vector<4>(columns + 8 * c * Width);
#pragma unroll(kPanels == 1 ? Width / 16 : 1)
      for (int top = 0; top < Width; top += 16) {
        Operand<Real, 4> entries[kPanels][2];
#pragma unroll
        for (int c = 0; c < 2 * kPanels; ++c) {
#pragma unroll
          for (int e = 0; e < 4; ++e) entries[c / 2][e / 2].set(e % 2 * 2 + c % 2, ahead[c][e]);
          ahead[c] = load_vector<4>(columns + 8 * c * Width + min(top + 16, Width - 16));
        }
#pragma unroll
        for (int g = 0; g < kGroups; ++g) {
          const Vector<Real, 4> run = load_vector<4>(own_inputs + 8 * g * kStride + top);
          Operand<Real, 2> pairs[2];
#pragma unroll
          for (int e = 0; e < 4; ++e) pairs[e / 2].set(e % 2, run[e]);
#pragma unroll
          for (int p = 0; p < kPanels; ++p) add_products(sums[p][g], entries[p], pairs);
        }
      }
#pragma unroll
      for (int at = 0; at < 4 * kPanels * kGroups; ++at) {
        const int g = at / (4 * kPanels), own = at % (4 * kPanels);
        const int task = 8 * g + 2 * lane_column() + at % 2;
        outputs[task * kStride + left + own / 2 * 8 + lane_row()] = sums[own / 4][g][at % 4];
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
