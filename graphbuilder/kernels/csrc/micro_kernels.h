// The arithmetic that is written for each instruction set. The ops check sizes, make tasks, and call these.
#pragma once

#include "attention.h"
#include "linear_attention.h"
#include "matmul.h"

typedef struct {
    const MatmulKernel *matmul[FORMAT_COUNT];
    // Optional: kernels on a matrix unit, which pay only from MANY_ROWS rows.
    const MatmulKernel *matmul_of_many_rows[FORMAT_COUNT];
    AttendBlock *attend_block;
    ScoreBlock *score_block;
    AttentionKernel exact_attention;
    // From the one for the most rows down to one for any number.
    AttentionKernel narrow_attention[3];
    RecurHead *recur_head;
} MicroKernels;

// The table for this processor, which is chosen as the library is registered.
extern const MicroKernels *micro_kernels;
