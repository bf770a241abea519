// The RMSNorm and LayerNorm ops, which can first add a residual.
#include <math.h>

#include "op.h"
#include "vector.h"

typedef struct {
    float epsilon;
    bool gives_sum;
} Attributes;

typedef struct {
    // Only a layer norm has a bias.
    const float *x, *residual, *weight, *bias;
    float *y, *sum, epsilon;
    size_t width;
} Norm;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes =
        (Attributes){float_attribute(node, "epsilon"), size_attribute(node, "gives_sum")};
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
    if (norm->bias) {
        float mean = sum_of(x, width) / (float)width;
        for (size_t i = 0; i < width; i++) {
            y[i] = x[i] - mean;
        }
        x = y;
    }
    float factor = 1 / sqrtf(sum_of_squares(x, width) / (float)width + norm->epsilon);
    for (size_t i = 0; i < width; i++) {
        y[i] = x[i] * factor * norm->weight[i] + (norm->bias ? norm->bias[i] : 0);
    }
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor x = input(call, 0), weight = input(call, 1), residual = input(call, 2), bias = input(call, 3);
    if (!require(call, x.rank > 0 && weight.count > 0 && weight.count == x.dims[x.rank - 1],
                 "the norm's weight does not have the width of x") ||
        !require(call, !is_given(&bias) || bias.count == weight.count,
                 "the norm's bias does not have the width of x") ||
        !require(call, is_given(&residual) ? has_dims(&residual, x.rank, x.dims) : !attributes->gives_sum,
                 "the residual does not have the shape of x")) {
        return;
    }
    Norm norm = {.x = x.data,
                 .residual = residual.data,
                 .weight = weight.data,
                 .bias = bias.data,
                 .y = output(call, 0, &x),
                 .sum = attributes->gives_sum ? output(call, 1, &x) : NULL,
                 .epsilon = attributes->epsilon,
                 .width = weight.count};
    for_each_row(call, x.count / norm.width, norm.width, normalize_row, &norm);
}

// RMSNorm(x, weight, residual) and LayerNorm(x, weight, residual, bias) give the norm of x + residual over
// the last axis, and that sum if asked.
#define NORM_OP(op_name, inputs_taken) \
    {.name = (op_name), \
     .input_count = (inputs_taken), \
     .inputs = {FLOAT32, FLOAT32, FLOAT32, FLOAT32}, \
     .output_count = 2, \
     .outputs = {FLOAT32, FLOAT32}, \
     .attribute_bytes = sizeof(Attributes), \
     .read_attributes = read_attributes, \
     .run = run}

const Op rms_norm_op = NORM_OP("RMSNorm", 3), layer_norm_op = NORM_OP("LayerNorm", 4);
