/* Device memory that the processes of one machine share, and an exchange of halos through it.
 *
 * Unlike the rest of the ABI, the calls that allocate, free and open do synchronise. */
#pragma once

#include "apex/abi.h"

#define APEX_PEER_HANDLE_BYTES 64
/* A transfer buffer has this many bytes before the halo. */
#define APEX_PEER_HEADER_BYTES 256

/* All four are aligned to 16 bytes. Without a neighbour `theirs` is null, and `into` gets zeros. */
typedef struct {
  const void* out;
  void *into, *own, *theirs; /* `theirs` is the neighbour's `own` that faces this rank */
} ApexHaloSide;

typedef struct {
  ApexHaloSide left, right;
  int64_t bytes;   /* of each halo; positive */
  int64_t tag;     /* the same on both neighbours */
  double timeout;  /* seconds */
  int32_t* failed; /* in pinned memory. A timeout sets it, and all the bits of a missing halo. */
} ApexHalos;

/* The memory is zeroed. */
APEX_API int32_t apex_peer_allocate(ApexQueue queue, int64_t bytes, int64_t* address);
APEX_API int32_t apex_peer_free(ApexQueue queue, void* address);
APEX_API int32_t apex_peer_export(ApexQueue queue, void* address, void* handle);
APEX_API int32_t apex_peer_open(ApexQueue queue, const void* handle, int64_t* address);

/* The transfer buffers may hold anything before, and are free again once the kernel has ended. */
APEX_API int32_t apex_peer_exchange(ApexQueue queue, const ApexHalos* args);
