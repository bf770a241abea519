// The RMSNorm op, which can first add a residual.
#include <math.h>

#include "op.h"
#include "vector.h"

typedef struct {
    float epsilon;
    bool gives_sum;
} Attributes;

typedef struct {
    const float *x, *residual, *weight;
    float *y, *sum, epsilon;
    size_t width;
} Norm;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes =
        (Attributes){float_attribute(node, "epsilon"), size_attribute(node, "gives_sum")};
}

static float mean_square(const float *x, size_t width) {
    vfloat squares = splat(0);
    size_t whole = width / LANES * LANES;
    for (size_t i = 0; i < whole; i += LANES) {
        squares = multiply_add(load(x + i), load(x + i), squares);
    }
    float total = sum_of_lanes(squares);
    for (size_t i = whole; i < width; i++) {
        total += x[i] * x[i];
    }
    return total / (float)width;
}

static void normalize_row(const void *job, size_t row) {
    const Norm *norm = job;
    size_t width = norm->width;
    const float *x = norm->x + row * width;
    float *y = norm->y + row * width;
    if (norm->residual) {
        float *sum = norm->sum ? norm->sum + row * width : y;
        for (size_t i = 0; i < width; i++) {
            sum[i] = x[i] + norm->residual[row * width + i];
        }
        x = sum;
    }
    float factor = 1 / sqrtf(mean_square(x, width) + norm->epsilon);
    for (size_t i = 0; i < width; i++) {
        y[i] = x[i] * factor * norm->weight[i];
    }
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor x = input(call, 0), weight = input(call, 1), residual = input(call, 2);
    if (!require(call, x.rank > 0 && weight.count > 0 && weight.count == x.dims[x.rank - 1],
                 "the norm's weight does not have the width of x") ||
        !require(call, is_given(&residual) ? has_dims(&residual, x.rank, x.dims) : !attributes->gives_sum,
                 "the residual does not have the shape of x")) {
        return;
    }
    Norm norm = {.x = x.data,
                 .residual = residual.data,
                 .weight = weight.data,
                 .y = output(call, 0, &x),
                 .sum = attributes->gives_sum ? output(call, 1, &x) : NULL,
                 .epsilon = attributes->epsilon,
                 .width = weight.count};
    for_each_row(call, x.count / norm.width, norm.width, normalize_row, &norm);
}

// RMSNorm(x, weight, residual) gives the norm of x + residual over the last axis, and that sum if asked.
const Op rms_norm_op = {
    .name = "RMSNorm",
    .input_count = 3,
    .inputs = {FLOAT32, FLOAT32, FLOAT32},
    .output_count = 2,
    .outputs = {FLOAT32, FLOAT32},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
