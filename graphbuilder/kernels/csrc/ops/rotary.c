// The Rotary op: rotary position embedding of merged heads, which may be some channels of a wider tensor.
#include "heads.h"

enum { X, COS, SIN, POSITIONS, INPUT_COUNT };

typedef struct {
    size_t heads;
    Span channels;
    bool is_interleaved;
} Attributes;

typedef struct {
    Rotary rotary;
    Heads x, y;
    size_t heads, tokens;
    const int64_t *positions;
} Turning;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){size_attribute(node, "heads"), span_attribute(node, "channels"),
                                             size_attribute(node, "is_interleaved")};
}

static void turn_token(const void *job, size_t index) {
    const Turning *turning = job;
    size_t sequence = index / turning->tokens, token = index % turning->tokens;
    for (size_t head = 0; head < turning->heads; head++) {
        rotate_vector(&turning->rotary, (size_t)turning->positions[index],
                      vector_at(&turning->x, sequence, head, token), turning->x.size,
                      vector_at(&turning->y, sequence, head, token));
    }
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor x = input(call, X), cos = input(call, COS), sin = input(call, SIN), y = x;
    Tensor positions = input(call, POSITIONS);
    Turning turning = {.rotary = {cos.data, sin.data, cos.dims[1], attributes->is_interleaved},
                       .heads = attributes->heads,
                       .tokens = x.dims[1],
                       .positions = positions.data};
    if (!require(call,
                 x.rank == 3 && view_heads(&x, x.dims[0], turning.heads, attributes->channels, &turning.x),
                 "x does not divide into its heads") ||
        !require(call, cos.rank == 2 && has_dims(&sin, 2, cos.dims) && cos.dims[1] <= turning.x.size / 2,
                 "the rotary tables do not fit the heads") ||
        !require(call, has_dims(&positions, 2, x.dims), "there must be one position for each token")) {
        return;
    }
    for (size_t i = 0; i < positions.count; i++) {
        require(call, (size_t)turning.positions[i] < cos.dims[0], "a position is outside the rotary tables");
    }
    y.dims[2] = turning.heads * turning.x.size;
    y.data = output(call, 0, &y);
    view_heads(&y, y.dims[0], turning.heads, (Span){0}, &turning.y);
    for_each_row(call, positions.count, y.dims[2], turn_token, &turning);
}

// Rotary(x [batch, tokens, channels], cos, sin, positions [batch, tokens])
const Op rotary_op = {
    .name = "Rotary",
    .input_count = INPUT_COUNT,
    .inputs = {FLOAT32, FLOAT32, FLOAT32, INT64},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
