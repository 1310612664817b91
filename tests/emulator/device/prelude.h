// Comes before every kernel's source, as a precompiled header.
#pragma once

#include <cmath>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "apex/abi.h"
#include "platform/platform.cuh"
#include "signatures.h"

// hipLaunchKernel gets only addresses, and HIP's compiler tells the runtime what they point to.
// Here the casts do so with which this header drops a kernel's type.
#define reinterpret_cast emulator::registered
#include "common/runtime.cuh"
#undef reinterpret_cast
