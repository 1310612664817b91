// Runs the threads of one block, each as a fiber.
#pragma once

#include <stdint.h>

#include <functional>

namespace emulator {

constexpr int kWave = 64, kMostThreads = 1024;

struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// Runs `body` in blockDim threads. Throws if they do not meet at their shuffles and barriers.
void run_block(const std::function<void()>& body, bool backwards);

// Returns the word of the lane whose number differs in `mask`.
uint64_t shuffle(uint64_t word, int mask);

// Returns whether any thread of the block has voted.
bool barrier(bool vote, const char* file, int line);

}  // namespace emulator
