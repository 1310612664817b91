/* The C ABI of libapex: what every family of operators shares.
 *
 * An entry point queues kernels on the caller's stream and returns. It allocates no device
 * memory and never synchronises, so it can be captured in a graph. It returns 0 on success;
 * otherwise apex_last_error() says what went wrong. */
#pragma once

#include <stdint.h>

/* Raised, with the library's soname, when an existing declaration changes. */
#define APEX_ABI_VERSION 1

#ifdef __cplusplus
#define APEX_API extern "C" __attribute__((visibility("default")))
#else
#define APEX_API __attribute__((visibility("default")))
#endif

enum { APEX_F32 = 0, APEX_F16 = 1, APEX_BF16 = 2, APEX_F64 = 3 };

/* Dense elements, aligned to their own size. An optional array is absent when data is null. */
typedef struct {
  void* data;
  int32_t dtype;
} ApexArray;

/* Where work is queued. The call leaves `device` as the thread's current one. */
typedef struct {
  int32_t device;
  void* stream;
} ApexQueue;

/* Scratch memory. An entry point that needs more than `bytes` queues nothing, raises `bytes`
 * to its need and returns 0. The caller then allocates that much and calls again. */
typedef struct {
  void* data;
  int64_t bytes;
} ApexWorkspace;

APEX_API int32_t apex_abi_version(void);

/* The cause and remedy of this thread's latest failure. */
APEX_API const char* apex_last_error(void);
