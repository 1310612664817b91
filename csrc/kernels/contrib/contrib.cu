// These kernels are compiled as one unit, since each takes less time than the toolkit's headers.
#include "contrib/dense.cuh"
#include "contrib/focal_loss.cuh"
#include "contrib/group_norm.cuh"
#include "contrib/index_mul_2d.cuh"
#include "contrib/transducer_joint.cuh"
#include "contrib/transducer_loss.cuh"
