// Many states: a block takes a tile of up to `Together` tasks that share a model, and a step is a
// matrix product. Between products each task has a team of threads, which share its states.
//
// The matrices are padded with zeros to `Width`, a multiple of 16.

#pragma once

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "hmm/records.cuh"

constexpr int kRowsPerThread = 8;  // of a product, by four columns

template <typename Real, int Width, int Together, int Team>
struct Tile {
  static constexpr int kThreads = Together * Team, kGroups = Together / kRowsPerThread;
  static constexpr int kAhead = 64 / sizeof(Real);  // rows of the matrix in flight
  static constexpr int kStride = Width + 4;         // keeps the groups' reads in different banks
  Real *inputs, *outputs;                           // (Together, kStride) each

  __device__ explicit Tile(Real* memory) : inputs(memory), outputs(memory + Together * kStride) {
    for (int at = threadIdx.x; at < Together * kStride; at += kThreads) inputs[at] = 0;
    __syncthreads();
  }

  __device__ static int own_task() { return threadIdx.x / Team; }
  __device__ static int rank() { return threadIdx.x % Team; }
  __device__ Real* own_input() const { return inputs + own_task() * kStride; }
  __device__ Real* own_output() const { return outputs + own_task() * kStride; }

  // outputs = inputs @ matrix, between two barriers.
  __device__ void multiply(const Real* __restrict__ matrix) const {
    __syncthreads();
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
    __syncthreads();
  }
};
