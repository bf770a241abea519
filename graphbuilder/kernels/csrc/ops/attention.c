// The Attention op: queries, keys and values that are given whole, with an optional mask or mod.
#include "attention.h"

#include <math.h>

enum { QUERIES, KEYS, VALUES, KEY_LENGTHS, SINKS, KEY_SCALES, VALUE_SCALES, CHOSEN, FIRST_OPERAND };

typedef struct {
    // These are needed only for tensors whose heads are merged. q, k and v may be channels of wider ones.
    size_t heads, kv_heads;
    Span q_channels, k_channels, v_channels;
    // A scale of 0 stands for 1 / sqrt(head size).
    float scale, softcap;
    // Query i then sees the keys up to i.
    bool is_causal;
    bool is_narrow, has_token_scales;
    bool merges_output, gives_log_sum_exp;
    bool names_mod;
    const Mod *mod;
} Attributes;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){.heads = size_attribute(node, "heads"),
                                             .kv_heads = size_attribute(node, "kv_heads"),
                                             .q_channels = span_attribute(node, "q_channels"),
                                             .k_channels = span_attribute(node, "k_channels"),
                                             .v_channels = span_attribute(node, "v_channels"),
                                             .is_narrow = size_attribute(node, "is_narrow"),
                                             .has_token_scales = size_attribute(node, "has_token_scales"),
                                             .merges_output = size_attribute(node, "merges_output"),
                                             .scale = float_attribute(node, "scale"),
                                             .softcap = float_attribute(node, "softcap"),
                                             .is_causal = size_attribute(node, "is_causal"),
                                             .gives_log_sum_exp = size_attribute(node, "gives_log_sum_exp"),
                                             .names_mod = integer_attribute(node, "mod"),
                                             .mod = find_mod(integer_attribute(node, "mod"))};
}

// Checks one operand of the mod, and lowers `keys` to the number that it covers.
static bool view_operand(Attention *attention, size_t index, Tensor tensor, size_t *keys) {
    Call *call = attention->call;
    OperandSpec spec = attention->mod->operands[index];
    OperandView *view = &attention->operands[index];
    *view = (OperandView){.whole = {tensor.data, tensor.count}};
    if (!require(call, tensor.type == spec.type && tensor.rank <= 4,
                 "a mask or a mod's operand has a wrong type")) {
        return false;
    }
    if (spec.kind == TABLE) {
        return require(call, tensor.count > 0, "a mod's table is empty");
    }
    size_t dims[4] = {1, 1, 1, 1}, full[3] = {attention->batch, attention->heads, attention->queries};
    memcpy(dims + 4 - tensor.rank, tensor.dims, tensor.rank * sizeof(size_t));
    size_t *strides[3] = {&view->batch_stride, &view->head_stride, &view->query_stride};
    size_t stride = dims[3] * element_bytes(spec.type);
    bool fits = spec.kind == PER_KEY || dims[3] == 1;
    for (size_t axis = 3; axis-- > 0; stride *= dims[axis]) {
        fits = fits && (dims[axis] == 1 || dims[axis] == full[axis]);
        *strides[axis] = dims[axis] == 1 ? 0 : stride;
    }
    *keys = spec.kind == PER_KEY ? min_size(*keys, dims[3]) : *keys;
    return require(call, fits, "a mask or a mod's operand does not broadcast to the scores");
}

void view_operands(Attention *attention, size_t first, size_t *keys) {
    for (size_t i = 0; attention->mod && i < attention->mod->operand_count; i++) {
        view_operand(attention, i, input(attention->call, first + i), keys);
    }
}

static void view_chosen(Call *call, Attention *attention) {
    Tensor chosen = input(call, CHOSEN);
    size_t groups = chosen.dims[1], count = chosen.dims[3];
    if (is_given(&chosen) &&
        require(call,
                has_dims(&chosen, 4, (size_t[]){attention->batch, groups, attention->queries, count}) &&
                    count > 0 && (groups == 1 || groups == attention->kv_heads) && !attention->is_causal,
                "the chosen keys do not fit the queries")) {
        attention->chosen = (Chosen){chosen.data, groups, count};
    }
}

// Sees q, k and v as heads, and gives the number of keys.
static bool read_operands(Call *call, Attention *attention, size_t *keys) {
    const Attributes *attributes = call->attributes;
    Tensor q = input(call, QUERIES), k = input(call, KEYS), v = input(call, VALUES);
    Tensor key_scales = input(call, KEY_SCALES), value_scales = input(call, VALUE_SCALES);
    size_t batch = attention->batch = q.dims[0];
    size_t heads = attention->heads = q.rank == 4 ? q.dims[1] : attributes->heads;
    size_t kv_heads = attention->kv_heads = k.rank == 4 ? k.dims[1] : attributes->kv_heads;
    if (!require(call,
                 view_heads(&q, batch, heads, attributes->q_channels, &attention->q) &&
                     view_heads(&k, batch, kv_heads, attributes->k_channels, &attention->k) &&
                     view_heads(&v, batch, kv_heads, attributes->v_channels, &attention->v) &&
                     heads % kv_heads == 0,
                 "q, k and v do not fit together in batch and heads") ||
        !require(call, (k.rank == 4 || k.type == FLOAT32) && (v.rank == 4 || v.type == FLOAT32),
                 "merged heads must be float32") ||
        !scale_cache(call, &attention->k, kv_heads, &key_scales, attributes->has_token_scales) ||
        !scale_cache(call, &attention->v, kv_heads, &value_scales, attributes->has_token_scales)) {
        return false;
    }
    attention->queries = tokens_of(&q);
    *keys = tokens_of(&k);
    return require(call, attention->q.size == attention->k.size && tokens_of(&v) == *keys,
                   "q, k and v do not fit together in size");
}

static void open_output(Call *call, Attention *attention, bool is_merged) {
    size_t heads = attention->heads, size = attention->v.size + attention->gives_log_sum_exp;
    Tensor y = is_merged ? (Tensor){FLOAT32, 3, .dims = {attention->batch, attention->queries, heads * size}}
                         : (Tensor){FLOAT32, 4, .dims = {attention->batch, heads, attention->queries, size}};
    y.data = output(call, 0, &y);
    view_heads(&y, attention->batch, heads, (Span){0}, &attention->output);
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor key_lengths = input(call, KEY_LENGTHS), sinks = input(call, SINKS);
    Attention attention = {.call = call,
                           .softcap = attributes->softcap,
                           .is_causal = attributes->is_causal,
                           .is_narrow = attributes->is_narrow,
                           .sinks = sinks.data,
                           .gives_log_sum_exp = attributes->gives_log_sum_exp,
                           .mod = attributes->mod};
    size_t all_keys;
    if (!read_operands(call, &attention, &all_keys)) {
        return;
    }
    size_t batch = attention.batch, keys = all_keys;
    attention.scale = attributes->scale != 0 ? attributes->scale : 1 / sqrtf((float)attention.q.size);
    require(call, !is_given(&sinks) || sinks.count == attention.heads,
            "there must be one sink for each head");
    require(call, !is_given(&key_lengths) || key_lengths.count == batch,
            "there must be one key length for each row");
    require(call, attention.mod || !attributes->names_mod, "the mod is not registered");
    view_operands(&attention, FIRST_OPERAND, &keys);
    view_chosen(call, &attention);

    Sequence *sequences = allocate(call, batch, sizeof(Sequence));
    for (size_t row = 0; row < batch && !call->failure; row++) {
        size_t length = is_given(&key_lengths) ? (size_t)((const int64_t *)key_lengths.data)[row] : keys;
        require(call, length <= all_keys, "a key length is outside the keys");
        sequences[row] = (Sequence){.queries = attention.queries, .keys = min_size(length, keys)};
    }
    open_output(call, &attention, attributes->merges_output);
    if (!call->failure) {
        attention.sequences = sequences;
        attend(&attention);
    }
    release(sequences);
}

// The inputs are those of the enum above, and then the mod's operands. Each of q, k, v and the output is
// [batch, heads, tokens, size] or [batch, tokens, heads * size]. k and v may be a cache of any type.
const Op attention_op = {
    .name = "Attention",
    .input_count = FIRST_OPERAND + MAX_OPERANDS,
    .inputs = {FLOAT32, ANY_TYPE, ANY_TYPE, INT64, FLOAT32, FLOAT32, FLOAT32, INT64},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
