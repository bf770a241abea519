// The CausalConv op: each channel, convolved with its own last few tokens.
#include "elementary.h"
#include "op.h"

enum { MAX_TAPS = 6 };

typedef struct {
    const float *x, *weight, *bias, *earlier;
    float *y;
    size_t tokens, channels, taps;
    bool activates;
} Convolution;

static void read_attributes(const OrtKernelInfo *node, void *activates) {
    *(bool *)activates = size_attribute(node, "activates");
}

INLINE void sum_taps(const size_t taps, const float *const *inputs, const float *weight, float *restrict y,
                     size_t channels) {
    for (size_t i = 0; i < channels; i++) {
        float sum = 0;
        UNROLL for (size_t tap = 0; tap < taps; tap++) { sum += inputs[tap][i] * weight[i * taps + tap]; }
        y[i] = sum;
    }
}

static void convolve_token(const void *job, size_t index) {
    const Convolution *conv = job;
    size_t channels = conv->channels, back = conv->taps - 1;
    size_t row = index / conv->tokens, token = index % conv->tokens;
    const float *inputs[MAX_TAPS] = {0};
    for (size_t tap = 0; tap <= back; tap++) {
        inputs[tap] = token + tap < back ? conv->earlier + (row * back + token + tap) * channels
                                         : conv->x + (index + tap - back) * channels;
    }
    float *restrict y = conv->y + index * channels;
    WITH_CONSTANT(conv->taps, MAX_TAPS, sum_taps, inputs, conv->weight, y, channels);
    for (size_t i = 0; i < (conv->bias ? channels : 0); i++) {
        y[i] += conv->bias[i];
    }
    for (size_t i = 0; i < (conv->activates ? channels : 0); i++) {
        y[i] *= sigmoid(y[i]);
    }
}

static void run(Call *call) {
    Tensor x = input(call, 0), weight = input(call, 1), bias = input(call, 2), earlier = input(call, 3);
    size_t rows = x.dims[0], channels = x.dims[2], taps = weight.dims[2];
    bool fits = x.rank == 3 && taps > 1 && taps <= MAX_TAPS &&
                has_dims(&weight, 3, (size_t[]){channels, 1, taps}) &&
                has_dims(&earlier, 3, (size_t[]){rows, taps - 1, channels}) &&
                (!is_given(&bias) || has_dims(&bias, 1, &channels));
    if (!require(call, fits, "the weight, the bias or the earlier tokens do not fit x")) {
        return;
    }
    Convolution conv = {.x = x.data,
                        .weight = weight.data,
                        .bias = bias.data,
                        .earlier = earlier.data,
                        .y = output(call, 0, &x),
                        .tokens = x.dims[1],
                        .channels = channels,
                        .taps = taps,
                        .activates = *(const bool *)call->attributes};
    for_each_row(call, x.count ? rows * conv.tokens : 0, channels, convolve_token, &conv);
}

// CausalConv(x, weight, bias, earlier), where x is [batch, tokens, channels] and the weight [channels, 1,
// taps]. `earlier` has the taps - 1 tokens before x. SiLU follows if it `activates`.
const Op causal_conv_op = {
    .name = "CausalConv",
    .input_count = 4,
    .inputs = {FLOAT32, FLOAT32, FLOAT32, FLOAT32},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(bool),
    .read_attributes = read_attributes,
    .run = run,
};
