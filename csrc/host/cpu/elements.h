// Moves runs of CPU elements between their dtype and the type of the arithmetic.
#pragma once

#include "apex/abi.h"

// Compiles a function, with all that it calls, for AVX2 as well; the loader picks what the
// processor has. There is no FMA in either, so both round alike.
#if defined(__x86_64__)
#define APEX_VECTORISED __attribute__((flatten, target_clones("avx2", "default")))
#else
#define APEX_VECTORISED __attribute__((flatten))
#endif

namespace apex::cpu {

void read_run(ApexArray array, int64_t start, int64_t count, float* buffer);
void read_run(ApexArray array, int64_t start, int64_t count, double* buffer);
void write_run(ApexArray array, int64_t start, int64_t count, const float* buffer);
void write_run(ApexArray array, int64_t start, int64_t count, const double* buffer);

// Where to work on the elements from `start`: in the array if it holds A, else in the buffer.
template <class A>
A* place_of(ApexArray array, int64_t start, A* buffer) {
  const int dtype = sizeof(A) == sizeof(float) ? APEX_F32 : APEX_F64;
  return array.dtype == dtype ? static_cast<A*>(array.data) + start : buffer;
}

// That place, holding the elements.
template <class A>
A* fetch(ApexArray array, int64_t start, int64_t count, A* buffer) {
  A* place = place_of(array, start, buffer);
  if (place == buffer) read_run(array, start, count, buffer);
  return place;
}

// Makes what was written to that place reach the array.
template <class A>
void flush(ApexArray array, int64_t start, int64_t count, A* buffer) {
  if (place_of(array, start, buffer) == buffer) write_run(array, start, count, buffer);
}

}  // namespace apex::cpu
