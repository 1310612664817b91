/* The optimizers' steps. Their formulas are in apex/rules. */
#pragma once

#include "apex/multi_tensor.h"

typedef struct {
  double beta1, beta2, eps, weight_decay;
  int32_t decoupled_decay; /* 1: the decay joins the update (AdamW); 0: the gradient */
  int32_t bias_correction;
} ApexAdam;

/* Lists: gradient, parameter, first moment, second moment. The first step is 1. */
APEX_API int32_t apex_adam(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                           double lr, int64_t step);

/* What changes from step to step, in device memory so that a captured graph sees it. */
typedef struct {
  const float* lr;
  const int32_t* step;
  const float* inv_scale;
  const int32_t* skip; /* nothing is written if this is 1 */
} ApexStepState;

/* As apex_adam, after multiplying the gradient by inv_scale in place. A fifth list holds master
 * weights: those are updated, and the parameter receives a rounded copy. */
APEX_API int32_t apex_adam_capturable(ApexQueue queue, const ApexTensorLists* lists,
                                      const ApexAdam* args, const ApexStepState* state);

/* As apex_adam_capturable, with a step for each slot. A negative one leaves its slot alone. With a
 * fifth list, the second holds master weights and the fifth their parameters: where a master does
 * not round to its parameter, the step starts from the parameter. */
APEX_API int32_t apex_adam_step(ApexQueue queue, const ApexTensorLists* lists, const ApexAdam* args,
                                const ApexStepState* state);

typedef struct {
  double lr, momentum, weight_decay;
  int32_t nesterov;
  const int32_t* skip; /* nothing is written unless this is 0 */
} ApexMomentum;

/* Lists: gradient, parameter, momentum buffer, and perhaps a copy of the parameter. */
typedef struct {
  ApexMomentum step;
  double dampening;
  ApexScalar gradient_scale;
  int32_t first_run, decay_after_momentum;
} ApexSgd;

APEX_API int32_t apex_sgd(ApexQueue queue, const ApexTensorLists* lists, const ApexSgd* args);

/* Lists: as apex_sgd. */
typedef struct {
  ApexSgd sgd;
  const float *gradient_norms, *parameter_norms; /* [slots], before gradient_scale */
  double trust, eps;
  int32_t adapts; /* 0: every tensor takes the plain learning rate */
} ApexLarsStep;

APEX_API int32_t apex_lars_step(ApexQueue queue, const ApexTensorLists* lists,
                                const ApexLarsStep* args);

/* Lists: gradient, parameter, sum of squares. */
typedef struct {
  double lr, eps, weight_decay;
  int32_t decoupled_decay;
} ApexAdagrad;

APEX_API int32_t apex_adagrad(ApexQueue queue, const ApexTensorLists* lists,
                              const ApexAdagrad* args);

/* Lists: gradient, parameter, first moment. */
typedef struct {
  ApexAdam moments;
  int32_t grad_averaging;
  double lr;
  int64_t step;
  const float* norms; /* [slots], from apex_running_norms */
} ApexNovoGrad;

APEX_API int32_t apex_novograd(ApexQueue queue, const ApexTensorLists* lists,
                               const ApexNovoGrad* args);

typedef struct {
  ApexAdam moments;
  int32_t grad_averaging;
  int32_t adapts; /* 0: every tensor takes the plain learning rate */
  int64_t step;
  const int32_t* steps; /* [slots]; if not null, replaces step as in apex_adam_step */
  /* The gradients' norm and its limit, before inv_scale. A limit of 0 is none. */
  ApexScalar lr, norm, limit, inv_scale;
  float *parameter_norms, *update_norms; /* [slots] */
  const int32_t* skip;                   /* nothing is written unless this is null or 0 */
} ApexLamb;

/* Updates the moments, and writes the norms. Lists: as apex_adam_step. */
APEX_API int32_t apex_lamb_moments(ApexQueue queue, const ApexTensorLists* lists,
                                   const ApexLamb* args, ApexWorkspace* workspace);

/* Then takes the step, by those norms. Lists: the same, less the gradient. */
APEX_API int32_t apex_lamb_move(ApexQueue queue, const ApexTensorLists* lists,
                                const ApexLamb* args);

/* The first half of a LAMB that stores its update. Lists: gradient, parameter, first moment, second
 * moment, update. */
typedef struct {
  ApexAdam moments;
  int32_t grad_averaging;
  int64_t step;
  const int32_t* device_step; /* replaces step, if not null */
  const float* decays;        /* [slots]; replaces the decoupled weight decay, if not null */
  /* The gradients' norm and its limit, before inv_scale. A limit of 0 is none. */
  ApexScalar norm, limit, inv_scale;
  float *parameter_norms, *update_norms; /* [slots], written; or both null */
  int32_t* flag;                         /* set if one of those is not finite; may be null */
  const int32_t* skip;                   /* nothing is written unless this is null or 0 */
} ApexLambUpdate;

APEX_API int32_t apex_lamb_update(ApexQueue queue, const ApexTensorLists* lists,
                                  const ApexLambUpdate* args, ApexWorkspace* workspace);

/* Its second half. Lists: parameter, update, and perhaps a copy of the parameter. */
typedef struct {
  ApexScalar lr;
  const float *parameter_norms, *update_norms; /* [slots] */
  int32_t adapts;                              /* 0: every tensor takes the plain learning rate */
  const int32_t* skip;                         /* as above */
} ApexLambApply;

APEX_API int32_t apex_lamb_apply(ApexQueue queue, const ApexTensorLists* lists,
                                 const ApexLambApply* args);

/* A dynamic loss scale that backs off only after `hysteresis` overflows in a row. */
typedef struct {
  float* scale;
  int32_t *growth_tracker, *hysteresis_tracker;
  const float* found_inf;
  double growth_factor, backoff_factor;
  int64_t growth_interval, hysteresis;
} ApexLossScale;

APEX_API int32_t apex_update_loss_scale(ApexQueue queue, const ApexLossScale* args);
