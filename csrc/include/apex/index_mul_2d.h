/* Products of the rows of dense matrices, gathered from a table or summed into one. */
#pragma once

#include "apex/abi.h"

/* Either every array is fp64 or none is. */
typedef struct {
  int64_t table_rows, rows, cols; /* all positive */
  ApexArray a, b, out;
  const int64_t* index; /* [rows] */
} ApexIndexMul;

/* out[i] = a[index[i]] * b[i], where a is the table. A negative index counts from its end, and one
 * outside it gives a row of NaN. */
APEX_API int32_t apex_index_mul_gather(ApexQueue queue, const ApexIndexMul* product);

/* out[r] = the sum of a[order[i]] * b[order[i]] over all i with index[i] == r, where out is the
 * table. The index is sorted, and `order` is a permutation of the rows. */
APEX_API int32_t apex_index_mul_scatter(ApexQueue queue, const ApexIndexMul* product,
                                        const int64_t* order);

/* The scatter, and in the same pass gathered[order[i]] = table[index[i]] * a[order[i]]. An index of
 * -1 or table_rows gives a row of NaN, and none lies beyond those. */
APEX_API int32_t apex_index_mul_backward(ApexQueue queue, const ApexIndexMul* product,
                                         const int64_t* order, ApexArray table, ApexArray gathered);
