// What a compiled kernel needs of runtime.cpp.

#pragma once

#pragma GCC visibility push(default)
namespace emulator {

struct Dimension {
  unsigned x;
};

struct Parameter {
  int kind, size, is_pointer;
};

extern Dimension thread_index, block_index, block_size, grid_size;
extern unsigned char* dynamic_shared;

// Takes the arguments of __launch_bounds__.
void require_bounds(unsigned threads, unsigned blocks = 1);

void sync_block(int line);

// Masks that are in use at one time must be equal or share no lane.
void sync_lanes(unsigned mask, int line);

// Waits for the warp, and returns the 32 values that its lanes passed.
const unsigned long long* exchange(unsigned mask, unsigned long long value, int line);

}  // namespace emulator
#pragma GCC visibility pop
