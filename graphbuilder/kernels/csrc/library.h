// What a library consists of. library.py writes its `contents`.
#pragma once

#include "micro_kernels.h"
#include "op.h"

typedef struct {
    const char *name;
    // The bits of `processor_features` that it needs.
    unsigned features;
    const MicroKernels *kernels;
} InstructionSet;

typedef struct {
    // A node runs only on the library whose id it has in its attribute `library`.
    int64_t id;
    // The fastest first. Each list ends with an empty entry.
    const InstructionSet *instruction_sets;
    const Mod *const *mods;
} Contents;

extern const Contents contents;

extern const Op all_gather_op, all_reduce_op, all_to_all_op, attention_op, begin_step_op, cache_write_op,
    causal_conv_op, choose_keys_op, end_step_op, linear_attention_op, matmul_op, moe_op, receive_op,
    layer_norm_op, rms_norm_op, rotary_op, send_op, shift_start_op, shift_wait_op, swiglu_op;
// One for each type of cache.
extern const Op group_query_attention_ops[4];

EXPORT unsigned processor_features(void);
