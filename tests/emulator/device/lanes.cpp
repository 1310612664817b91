// The lanes of a wave take turns, each running to its next stop: a shuffle, a barrier or its end.
// A wave goes on until a barrier, and only then does the next one start. So a wave that reads what
// another writes, with no barrier between them, finds it missing in one of the two directions.
#include "lanes.h"

#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace emulator {
namespace {

struct Stop {
  enum { kEnd, kShuffle, kBarrier } kind;
  int detail;  // a shuffle's mask, or a barrier's line
  const char* file;

  bool operator==(const Stop& other) const {
    return kind == other.kind && detail == other.detail &&
           (file == other.file || !strcmp(file, other.file));
  }

  std::string text() const {
    if (kind == kEnd) return "has returned";
    if (kind == kShuffle) return "is at a shuffle with mask " + std::to_string(detail);
    return "is at the barrier of " + std::string(file) + ":" + std::to_string(detail);
  }
};

struct Fiber {
  void* registers[5];
  Fiber* next;
  dim3 index;
  Stop stop;
  uint64_t given, taken;
};

Fiber scheduler, fibers[kMostThreads], *current = &scheduler;
int started = 0;
const std::function<void()>* body;
bool votes, outcome;

// The jump may not be in the function that has set its target.
[[gnu::noinline]] void resume(Fiber* fiber) { __builtin_longjmp(fiber->registers, 1); }

// swapcontext would make two system calls.
[[gnu::noinline]] void switch_to(Fiber* next) {
  if (__builtin_setjmp(current->registers)) return;
  current = next;
  threadIdx = next->index;
  resume(next);
}

void stop_at(Stop stop) {
  current->stop = stop;
  switch_to(current->next);
}

void serve() {
  switch_to(&scheduler);
  for (;;) {
    (*body)();
    stop_at({Stop::kEnd});
  }
}

void start_fiber(int thread) {
  constexpr size_t kGuard = 4096, kStack = 128 * 1024, kEach = kGuard + kStack;
  static void* const stacks =
      mmap(nullptr, kMostThreads * kEach, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* stack = static_cast<char*>(stacks) + thread * kEach + kGuard;
  if (stacks == MAP_FAILED || mprotect(stack, kStack, PROT_READ | PROT_WRITE))
    throw std::runtime_error("there is no memory for the lanes' stacks");
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Stacks that end alike would compete for a few lines of the cache.
  context.uc_stack.ss_size = kStack - thread % kWave * 64;
  makecontext(&context, serve, 0);
  if (__builtin_setjmp(scheduler.registers)) return;
  current = &fibers[thread];
  setcontext(&context);
}

[[noreturn]] void fail(const std::string& problem) {
  started = 0;  // They are in the middle of a kernel.
  throw std::runtime_error(problem);
}

void check_together(int one, int other) {
  if (fibers[one].stop == fibers[other].stop) return;
  fail("thread " + std::to_string(one) + " " + fibers[one].stop.text() + ", but thread " +
       std::to_string(other) + " " + fibers[other].stop.text());
}

// Runs the threads from `first` to before `end` up to their next barrier, or their end.
void run_wave(int first, int end, bool backwards) {
  for (int thread = first; thread < end; ++thread) {
    const int next = backwards ? thread - 1 : thread + 1;
    fibers[thread].next = first <= next && next < end ? &fibers[next] : &scheduler;
  }
  for (;;) {
    switch_to(&fibers[backwards ? end - 1 : first]);
    for (int thread = first + 1; thread < end; ++thread) check_together(first, thread);
    if (fibers[first].stop.kind != Stop::kShuffle) return;
    for (int thread = first; thread < end; ++thread) {
      const int source = thread ^ fibers[first].stop.detail;
      if (source < first || source >= end) {
        fail("thread " + std::to_string(thread) + " shuffles with thread " +
             std::to_string(source) + ", which is not in its wave");
      }
      fibers[thread].taken = fibers[source].given;
    }
  }
}

}  // namespace

void run_block(const std::function<void()>& kernel, bool backwards) {
  const int threads = blockDim.x * blockDim.y * blockDim.z, waves = (threads + kWave - 1) / kWave;
  for (; started < threads; ++started) start_fiber(started);
  Fiber* fiber = fibers;
  for (uint32_t z = 0; z < blockDim.z; ++z) {
    for (uint32_t y = 0; y < blockDim.y; ++y) {
      for (uint32_t x = 0; x < blockDim.x; ++x) fiber++->index = dim3(x, y, z);
    }
  }
  body = &kernel;
  do {
    votes = false;
    for (int turn = 0; turn < waves; ++turn) {
      const int first = (backwards ? waves - 1 - turn : turn) * kWave;
      run_wave(first, std::min(first + kWave, threads), backwards);
    }
    for (int first = kWave; first < threads; first += kWave) check_together(0, first);
    outcome = votes;
  } while (fibers[0].stop.kind == Stop::kBarrier);
}

uint64_t shuffle(uint64_t word, int mask) {
  current->given = word;
  stop_at({Stop::kShuffle, mask});
  return current->taken;
}

bool barrier(bool vote, const char* file, int line) {
  votes |= vote;
  stop_at({Stop::kBarrier, line, file});
  return outcome;
}

}  // namespace emulator
