// The focal loss on the CPU, for fp32 or fp64 logits.
#include "apex/rules/focal_loss.h"

#include <numeric>
#include <vector>

#include "runtime.h"

namespace apex::cpu {
namespace {

// Calls visit(row, index, term) for each logit. A row belongs to one thread.
template <class A, class Visit>
void each_term(ApexQueue queue, const ApexFocalLoss& focal, Visit visit) {
  const FocalRule<A> rule(focal);
  const A* logits = static_cast<const A*>(focal.logits.data);
  Threads(queue).for_each(focal.rows, focal.cols, [&](int64_t row) {
    for (int64_t column = 0; column < focal.cols; ++column) {
      const int64_t index = row * focal.cols + column;
      visit(row, index, rule(logits[index], column, focal.targets[row]));
    }
  });
}

}  // namespace
}  // namespace apex::cpu

using namespace apex::cpu;

int32_t apex_focal_loss_forward(ApexQueue queue, const ApexFocalLoss* focal, void* loss,
                                ApexWorkspace*) {
  return entry_point(focal->logits, [&](auto zero) {
    using A = decltype(zero);
    std::vector<double> sums(focal->rows);
    each_term<A>(queue, *focal, [&](int64_t row, int64_t, auto term) { sums[row] += term.loss; });
    *static_cast<A*>(loss) =
        std::accumulate(sums.begin(), sums.end(), 0.0) / *static_cast<const A*>(focal->divisor);
  });
}

int32_t apex_focal_loss_backward(ApexQueue queue, const ApexFocalLoss* focal, const void* dloss,
                                 ApexArray dlogits) {
  return entry_point(focal->logits, [&](auto zero) {
    using A = decltype(zero);
    const A factor = *static_cast<const A*>(dloss) / *static_cast<const A*>(focal->divisor);
    A* out = static_cast<A*>(dlogits.data);
    each_term<A>(queue, *focal,
                 [&](int64_t, int64_t i, auto term) { out[i] = term.slope * factor; });
  });
}
