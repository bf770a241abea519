// The SwiGLU op: silu(gate) * up in one pass.
#include "elementary.h"
#include "op.h"

typedef struct {
    const float *gate, *up;
    float *y;
    size_t width, input_stride;
} Gating;

static void gate_row(const void *job, size_t row) {
    const Gating *gating = job;
    const float *gate = gating->gate + row * gating->input_stride,
                *up = gating->up + row * gating->input_stride;
    float *restrict y = gating->y + row * gating->width;
    for (size_t i = 0; i < gating->width; i++) {
        y[i] = gate[i] * sigmoid(gate[i]) * up[i];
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
                         .width = width,
                         .input_stride = stride};
        for_each_row(call, gate.count / stride, width, gate_row, &gating);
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
