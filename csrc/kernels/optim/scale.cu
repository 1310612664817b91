#include "apex/rules/scale.h"
#include "optim/multi_tensor.cuh"

using namespace apex;

int32_t apex_scale(ApexQueue queue, const ApexTensorLists* lists, const ApexScale* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    launch_uniform<Dtypes<APEX_F16, APEX_F32>, Dtypes<APEX_BF16, APEX_F32>,
                   Dtypes<APEX_F32, APEX_F16>, Dtypes<APEX_F32, APEX_BF16>>(gpu, *lists,
                                                                            ScaleRule{{}, *args});
  });
}

int32_t apex_axpby(ApexQueue queue, const ApexTensorLists* lists, const ApexAxpby* args) {
  return entry_point(queue, [&](const Gpu& gpu) {
    launch_uniform<Dtypes<APEX_F16, APEX_F32, APEX_F32>, Dtypes<APEX_BF16, APEX_F32, APEX_F32>>(
        gpu, *lists, AxpbyRule{{}, *args});
  });
}
