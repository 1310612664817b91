// Each family of operators adds its own to this namespace.
#include <torch/library.h>

TORCH_LIBRARY(apex, m) {}
