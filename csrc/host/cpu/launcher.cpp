#include "launcher.h"

namespace apex::cpu {

std::vector<Chunk> chunks_of(const ApexTensorLists& lists) {
  std::vector<Chunk> chunks;
  for (int64_t slot = 0; slot < lists.slots; ++slot) {
    for (int64_t begin = 0; begin < lists.sizes[slot]; begin += kChunk) {
      chunks.push_back({slot, begin, std::min(begin + kChunk, lists.sizes[slot])});
    }
  }
  return chunks;
}

void for_each_chunk(const Threads& threads, const std::vector<Chunk>& chunks,
                    const std::function<void(int64_t)>& work) {
  // Threads share out the elements, not the chunks, of which many may be short.
  std::vector<int64_t> starts{0};
  for (const Chunk& chunk : chunks) starts.push_back(starts.back() + chunk.end - chunk.begin);
  threads.for_ranges(starts.back(), 2 * kChunk, [&](int64_t first, int64_t last) {
    auto start = std::lower_bound(starts.begin(), starts.end(), first);
    for (; *start < last; ++start) work(start - starts.begin());
  });
}

}  // namespace apex::cpu
