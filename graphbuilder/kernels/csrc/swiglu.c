// The SwiGLU op: silu(gate) * up in one pass.
#include "elementary.h"
#include "op.h"
#include "vector.h"

enum { TASK_NUMBERS = 1 << 14 };

typedef struct {
    const float *gate, *up;
    float *y;
    size_t rows, width, input_stride, task_rows;
} Gating;

static void gate_rows(void *job, size_t task) {
    const Gating *gating = job;
    size_t first = task * gating->task_rows, width = gating->width;
    for (size_t row = first; row < min_size(first + gating->task_rows, gating->rows); row++) {
        const float *gate = gating->gate + row * gating->input_stride;
        const float *up = gating->up + row * gating->input_stride;
        float *restrict y = gating->y + row * width;
        for (size_t i = 0; i < width; i++) {
            y[i] = gate[i] * sigmoid(gate[i]) * up[i];
        }
    }
}

static void run(Call *call) {
    Tensor gate = input(call, 0), up = input(call, 1), y = gate;
    if (!require(call, gate.rank > 0, "the gate has no axes")) {
        return;
    }
    size_t stride = gate.dims[gate.rank - 1], width = is_given(&up) ? stride : stride / 2;
    bool fits = is_given(&up) ? has_dims(&up, gate.rank, gate.dims) : stride % 2 == 0;
    if (!require(call, fits, "the gate and the up projection differ in shape")) {
        return;
    }
    y.dims[y.rank - 1] = width;
    y.data = output(call, 0, &y);
    if (gate.count > 0) {
        Gating gating = {.gate = gate.data,
                         .up = is_given(&up) ? up.data : (const float *)gate.data + width,
                         .y = y.data,
                         .rows = gate.count / stride,
                         .width = width,
                         .input_stride = stride,
                         .task_rows = divide_up(TASK_NUMBERS, width)};
        parallel_for(call, divide_up(gating.rows, gating.task_rows), gate_rows, &gating);
    }
}

// SwiGLU(gate, up), or SwiGLU(both) with the gate in the first half of the last axis.
const Op swiglu_op = {
    .name = "SwiGLU",
    .input_count = 2,
    .inputs = {FLOAT32, FLOAT32},
    .output_count = 1,
    .outputs = {FLOAT32},
    .run = run,
};
