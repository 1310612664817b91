#include "apex/rules/adagrad.h"
#include "optim/multi_tensor.cuh"

using namespace apex;

int32_t apex_adagrad(ApexQueue queue, const ApexTensorLists* lists, const ApexAdagrad* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    launch_uniform<Dtypes<APEX_F16, APEX_F16, APEX_F32>, Dtypes<APEX_BF16, APEX_BF16, APEX_F32>>(
        gpu, *lists, AdagradRule{{}, *args});
  });
}
