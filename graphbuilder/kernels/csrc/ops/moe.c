// The MoE op: each token goes through the gated MLPs of its top-k experts, weighed by the softmax of their
// logits.
//
// An expert's tokens are gathered into one matrix, so its weights are read once. The outputs of its first
// matrix alternate between the gate and the up projection.

#include "elementary.h"
#include "matmul.h"

// activation = gate * sigmoid(alpha * gate) * (up + beta), with the gate below `limit` and up within it.
typedef struct {
    size_t top_k;
    float alpha, beta, limit;
    bool is_unrounded;
} Attributes;

// One expert's turn: the tokens that chose it, and their numbers at each stage.
typedef struct {
    const Attributes *attributes;
    size_t hidden, inner, count;
    size_t *tokens;
    float *shares, *inputs, *gate_up, *activations, *outputs;
} Expert;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){.top_k = size_attribute(node, "top_k"),
                                             .alpha = float_attribute(node, "alpha"),
                                             .beta = float_attribute(node, "beta"),
                                             .limit = float_attribute(node, "limit"),
                                             .is_unrounded = size_attribute(node, "is_unrounded")};
}

// Sets one token's share of each expert, and -1 for those that it did not choose. A tie goes to the first.
static void route(const float *logits, size_t experts, size_t top_k, float *shares) {
    float peak = 0, total = 0;
    for (size_t expert = 0; expert < experts; expert++) {
        shares[expert] = -1;
    }
    for (size_t rank = 0; rank < top_k; rank++) {
        size_t best = experts;
        for (size_t expert = 0; expert < experts; expert++) {
            if (shares[expert] < 0 && (best == experts || logits[expert] > logits[best])) {
                best = expert;
            }
        }
        peak = rank == 0 ? logits[best] : peak;
        shares[best] = exponential(logits[best] - peak);
        total += shares[best];
    }
    for (size_t expert = 0; expert < experts; expert++) {
        shares[expert] = shares[expert] < 0 ? -1 : shares[expert] / total;
    }
}

static void activate(const Expert *expert) {
    const Attributes settings = *expert->attributes;
    const float *gate_up = expert->gate_up;
    float *restrict activations = expert->activations;
    for (size_t i = 0, count = expert->count * expert->inner; i < count; i++) {
        float gate = gate_up[2 * i] > settings.limit ? settings.limit : gate_up[2 * i];
        float up = fabsf(gate_up[2 * i + 1]) > settings.limit ? copysignf(settings.limit, gate_up[2 * i + 1])
                                                              : gate_up[2 * i + 1];
        activations[i] = gate * sigmoid(settings.alpha * gate) * (up + settings.beta);
    }
}

static void add_expert(Call *call, const Expert *expert, Matrix gate_up, Matrix down, const float *x,
                       float *y) {
    size_t hidden = expert->hidden;
    for (size_t i = 0; i < expert->count; i++) {
        memcpy(expert->inputs + i * hidden, x + expert->tokens[i] * hidden, hidden * sizeof(float));
    }
    matmul(call, &gate_up, 1, expert->inputs, expert->count, NULL, expert->gate_up);
    activate(expert);
    matmul(call, &down, 1, expert->activations, expert->count, NULL, expert->outputs);
    for (size_t i = 0; i < expert->count; i++) {
        float *restrict sum = y + expert->tokens[i] * hidden, share = expert->shares[i];
        for (size_t channel = 0; channel < hidden; channel++) {
            sum[channel] += share * expert->outputs[i * hidden + channel];
        }
    }
}

static void mix(Call *call, const Matrix *gate_up, const Matrix *down, const float *x, const float *logits,
                size_t tokens, float *y) {
    size_t experts = down->header.stack, hidden = down->header.outputs, inner = down->header.inputs;
    Expert expert = {.attributes = call->attributes, .hidden = hidden, .inner = inner};
    float *shares = allocate(call, tokens, (experts + 1 + 2 * hidden + 3 * inner) * sizeof(float));
    expert.tokens = allocate(call, tokens, sizeof(size_t));
    if (shares && expert.tokens) {
        expert.shares = shares + tokens * experts;
        expert.inputs = expert.shares + tokens;
        expert.outputs = expert.inputs + tokens * hidden;
        expert.gate_up = expert.outputs + tokens * hidden;
        expert.activations = expert.gate_up + tokens * 2 * inner;
        memset(y, 0, tokens * hidden * sizeof(float));
        for (size_t token = 0; token < tokens; token++) {
            route(logits + token * experts, experts, expert.attributes->top_k, shares + token * experts);
        }
        for (size_t index = 0; index < experts; index++) {
            expert.count = 0;
            for (size_t token = 0; token < tokens; token++) {
                if (shares[token * experts + index] != -1) {
                    expert.tokens[expert.count] = token;
                    expert.shares[expert.count++] = shares[token * experts + index];
                }
            }
            if (expert.count > 0) {
                add_expert(call, &expert, matrix_in_stack(gate_up, index), matrix_in_stack(down, index), x,
                           y);
            }
        }
    }
    release(shares);
    release(expert.tokens);
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor x = input(call, 0), logits = input(call, 1), first = input(call, 2), second = input(call, 3);
    Matrix gate_up, down;
    if (!open_matrix(call, &first, attributes->is_unrounded, &gate_up) ||
        !open_matrix(call, &second, attributes->is_unrounded, &down)) {
        return;
    }
    size_t experts = down.header.stack, hidden = down.header.outputs, tokens = x.count / hidden;
    if (require(call,
                gate_up.header.stack == experts && gate_up.header.inputs == hidden &&
                    gate_up.header.outputs == (size_t)2 * down.header.inputs,
                "the experts' two matrices do not fit together") &&
        require(call, x.rank > 0 && x.dims[x.rank - 1] == hidden, "x does not have the experts' width") &&
        require(call, logits.count == tokens * experts, "each token needs one logit for each expert") &&
        require(call, attributes->top_k > 0 && attributes->top_k <= experts, "top_k is out of range")) {
        float *y = output(call, 0, &x);
        if (y && tokens > 0) {
            mix(call, &gate_up, &down, x.data, logits.data, tokens, y);
        }
    }
}

// MoE(x, router logits, packed gate and up projections, packed down projections)
const Op moe_op = {
    .name = "MoE",
    .input_count = 4,
    .inputs = {FLOAT32, FLOAT32, UINT8, UINT8},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
