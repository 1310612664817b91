/* Master weights, and the model's parameters that they round to. See apex/rules/masters.h. */
#pragma once

#include "apex/multi_tensor.h"

/* Lists: master, parameter. */
typedef struct {
  uint32_t* digests; /* [slots]: of each parameter, as the last of these calls left it */
  int32_t* winners;  /* [slots]: scratch memory */
} ApexMasters;

/* Where a master does not round to its parameter, it takes the parameter's value. But if only the
 * master has changed since the digest was made, the parameter takes the master's. */
APEX_API int32_t apex_reconcile_masters(ApexQueue queue, const ApexTensorLists* lists,
                                        const ApexMasters* args, ApexWorkspace* workspace);

/* Rounds each master into its parameter. `winners` is unused. */
APEX_API int32_t apex_publish_masters(ApexQueue queue, const ApexTensorLists* lists,
                                      const ApexMasters* args, ApexWorkspace* workspace);
