// The MoE op: each token goes through the gated MLPs of its top-k experts, weighed by the softmax of their
// logits.
//
// An expert's tokens are gathered into one matrix, so its weights are read once. Experts run in waves, so
// that every thread has work. The outputs of an expert's first matrix alternate between the gate and the up
// projection.

#include "elementary.h"
#include "matmul.h"

// activation = gate * sigmoid(alpha * gate) * (up + beta), with the gate below `limit` and up within it.
typedef struct {
    size_t top_k;
    float alpha, beta, limit;
    bool is_unrounded;
} Attributes;

// A wave has room for this many rows, or for one of each token if that is more.
enum { LEAST_WAVE_ROWS = 256 };

// Some experts that run at once. Each has a run of rows, one for each token that chose it.
typedef struct {
    const Attributes *attributes;
    const Matrix *gate_up, *down;
    size_t tokens, experts, hidden, inner;
    const float *x, *logits;
    float *y;
    // [tokens, experts], as `route` sets them.
    float *shares;
    size_t first_expert, end_expert, rows;
    // [tokens, experts]: where a token's row of an expert lies.
    size_t *row_of;
    // Each row's numbers at each stage. The outputs take the place of the inputs.
    float *vectors, *gated, *activations;
    Product *firsts, *seconds;
    size_t product_count;
} Wave;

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

static void route_token(const void *job, size_t token) {
    const Wave *wave = job;
    size_t at = token * wave->experts;
    route(wave->logits + at, wave->experts, wave->attributes->top_k, wave->shares + at);
    memset(wave->y + token * wave->hidden, 0, wave->hidden * sizeof(float));
}

static bool chose(const Wave *wave, size_t token, size_t expert) {
    return wave->shares[token * wave->experts + expert] != -1;
}

// Gives an expert its rows and its products, unless the wave lacks the room.
static bool admit(Wave *wave, size_t expert, size_t room) {
    size_t first = wave->rows, count = 0;
    for (size_t token = 0; token < wave->tokens; token++) {
        wave->row_of[token * wave->experts + expert] = first + count;
        count += chose(wave, token, expert);
    }
    if (count == 0 || first + count > room) {
        return count == 0;
    }
    float *vectors = wave->vectors + first * wave->hidden;
    wave->firsts[wave->product_count] = (Product){.matrix = matrix_in_stack(wave->gate_up, expert),
                                                  .rows = count,
                                                  .x = vectors,
                                                  .y = wave->gated + first * 2 * wave->inner,
                                                  .y_stride = 2 * wave->inner};
    wave->seconds[wave->product_count++] = (Product){.matrix = matrix_in_stack(wave->down, expert),
                                                     .rows = count,
                                                     .x = wave->activations + first * wave->inner,
                                                     .y = vectors,
                                                     .y_stride = wave->hidden};
    wave->rows += count;
    return true;
}

static float *vector_of(const Wave *wave, size_t token, size_t expert) {
    return wave->vectors + wave->row_of[token * wave->experts + expert] * wave->hidden;
}

static void gather_token(const void *job, size_t token) {
    const Wave *wave = job;
    for (size_t expert = wave->first_expert; expert < wave->end_expert; expert++) {
        if (chose(wave, token, expert)) {
            memcpy(vector_of(wave, token, expert), wave->x + token * wave->hidden,
                   wave->hidden * sizeof(float));
        }
    }
}

static void activate_row(const void *job, size_t row) {
    const Wave *wave = job;
    const Attributes settings = *wave->attributes;
    const float *gated = wave->gated + row * 2 * wave->inner;
    float *restrict activations = wave->activations + row * wave->inner;
    for (size_t i = 0, inner = wave->inner; i < inner; i++) {
        float gate = gated[2 * i] > settings.limit ? settings.limit : gated[2 * i], up = gated[2 * i + 1];
        up = fabsf(up) > settings.limit ? copysignf(settings.limit, up) : up;
        activations[i] = gate * sigmoid(settings.alpha * gate) * (up + settings.beta);
    }
}

// In the order of the experts, so that a token's sum does not depend on the waves.
static void add_to_token(const void *job, size_t token) {
    const Wave *wave = job;
    float *restrict sum = wave->y + token * wave->hidden;
    for (size_t expert = wave->first_expert; expert < wave->end_expert; expert++) {
        if (chose(wave, token, expert)) {
            const float *own = vector_of(wave, token, expert);
            float share = wave->shares[token * wave->experts + expert];
            for (size_t channel = 0, hidden = wave->hidden; channel < hidden; channel++) {
                sum[channel] += share * own[channel];
            }
        }
    }
}

static void run_waves(Call *call, Wave *wave, size_t room) {
    for_each_row(call, wave->tokens, wave->attributes->top_k * wave->experts + wave->hidden, route_token,
                 wave);
    while (wave->end_expert < wave->experts && !call->failure) {
        wave->first_expert = wave->end_expert;
        wave->rows = wave->product_count = 0;
        while (wave->end_expert < wave->experts && admit(wave, wave->end_expert, room)) {
            wave->end_expert++;
        }
        size_t token_numbers = divide_up(wave->rows, wave->tokens) * wave->hidden;
        for_each_row(call, wave->tokens, token_numbers, gather_token, wave);
        multiply_all(call, wave->firsts, wave->product_count);
        for_each_row(call, wave->rows, 8 * wave->inner, activate_row, wave);
        multiply_all(call, wave->seconds, wave->product_count);
        for_each_row(call, wave->tokens, token_numbers, add_to_token, wave);
    }
}

static void mix(Call *call, Wave wave) {
    size_t room = min_size(wave.tokens * wave.attributes->top_k, max_size(wave.tokens, LEAST_WAVE_ROWS));
    wave.shares = allocate(call, wave.tokens, wave.experts * sizeof(float));
    wave.row_of = allocate(call, wave.tokens, wave.experts * sizeof(size_t));
    wave.vectors = allocate(call, room, (wave.hidden + 3 * wave.inner) * sizeof(float));
    wave.firsts = allocate(call, wave.experts, 2 * sizeof(Product));
    if (!call->failure) {
        wave.gated = wave.vectors + room * wave.hidden;
        wave.activations = wave.gated + room * 2 * wave.inner;
        wave.seconds = wave.firsts + wave.experts;
        run_waves(call, &wave, room);
    }
    release(wave.shares);
    release(wave.row_of);
    release(wave.vectors);
    release(wave.firsts);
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
            mix(call, (Wave){attributes, &gate_up, &down, tokens, experts, hidden, down.header.inputs,
                             .x = x.data, .logits = logits.data, .y = y});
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
