#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <new>

namespace apex::cpu {
namespace {

using Parallel = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);

struct Ranges {
  const std::function<void(int64_t, int64_t)>& work;
  int64_t count, length;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};

  // The runtime may start fewer threads than were asked for, so each takes ranges while any remain.
  static void take(void* data) {
    Ranges& self = *static_cast<Ranges*>(data);
    for (int64_t first; (first = self.next.fetch_add(self.length)) < self.count;) {
      if (entry_point([&] { self.work(first, std::min(first + self.length, self.count)); })) {
        self.failed = true;
      }
    }
  }
};

}  // namespace

void Threads::for_ranges(int64_t count, int64_t grain,
                         const std::function<void(int64_t, int64_t)>& work) const {
  if (count == 0) return;
  const int64_t parts = std::min<int64_t>(queue_.device, count / grain);
  if (parts < 2 || !queue_.stream) return work(0, count);
  Ranges ranges{work, count, (count + parts - 1) / parts};
  // Always the whole team: libgomp ends the threads that a smaller one leaves over.
  reinterpret_cast<Parallel>(queue_.stream)(Ranges::take, &ranges, queue_.device, 0);
  if (ranges.failed) throw std::bad_alloc();
}

int32_t entry_point(const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace apex::cpu

int32_t apex_abi_version() { return APEX_ABI_VERSION; }

// Nothing else can fail here.
const char* apex_last_error() { return "apex ran out of CPU memory. Use smaller tensors."; }
