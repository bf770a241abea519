// The ChooseKeys op: scores each query's keys by an index, and lists those of its best blocks. ops/choice.py
// defines the result.
//
// Queries go in waves, so the scores never exist whole. A wave is scored by runs of queries and of keys, and
// then each query finds its exact top k.
#include <math.h>

#include "micro_kernels.h"

enum { QUERIES, KEYS, POSITIONS, ENDS, WEIGHTS, FIRST_OPERAND };
enum { WAVE_SCORES = 1 << 21, TASK_ROWS = 4 * BAND_ROWS, TASK_KEYS = 16 * KEY_TILE };

typedef struct {
    size_t top_k, block, recent, groups;
    bool is_pooled, is_causal, has_tail, is_narrow, has_token_scales;
    int64_t mod;
} Attributes;

// Some queries of one sequence. The index is attention without values, whose KV heads are the groups.
typedef struct {
    const Attributes *attributes;
    const Attention *index;
    const int64_t *positions, *ends;
    const float *weights;
    // The slots of the cache, and the length of a query's list.
    size_t capacity, listed;
    int64_t *chosen;
    size_t sequence;
    Span queries;
    size_t run_queries, key_runs;
    // [groups, queries, stride]
    float *scores;
    size_t stride;
} Wave;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){.top_k = size_attribute(node, "top_k"),
                                             .block = size_attribute(node, "block"),
                                             .recent = size_attribute(node, "recent"),
                                             .groups = size_attribute(node, "groups"),
                                             .is_pooled = size_attribute(node, "is_pooled"),
                                             .is_causal = size_attribute(node, "is_causal"),
                                             .has_tail = size_attribute(node, "has_tail"),
                                             .is_narrow = size_attribute(node, "is_narrow"),
                                             .has_token_scales = size_attribute(node, "has_token_scales"),
                                             .mod = integer_attribute(node, "mod")};
}

static size_t position_of(const Wave *wave, size_t query) {
    return wave->positions ? (size_t)wave->positions[wave->sequence * wave->index->queries + query] : 0;
}

// How many keys a query chooses from.
static size_t keys_seen(const Wave *wave, size_t query) {
    size_t real = min_size((size_t)wave->ends[wave->sequence], wave->capacity);
    return wave->attributes->is_causal ? min_size(position_of(wave, query) + 1, real) : real;
}

static size_t keys_scored(const Wave *wave, size_t query) {
    size_t scored = keys_seen(wave, query) / (wave->attributes->is_pooled ? wave->attributes->block : 1);
    return min_size(scored, wave->index->sequences[wave->sequence].keys);
}

static size_t most_scored(const Wave *wave, Span queries) {
    size_t most = 0;
    for (size_t query = queries.first; query < queries.end; query++) {
        most = max_size(most, keys_scored(wave, query));
    }
    return most;
}

static float *scores_of(const Wave *wave, size_t group, size_t query) {
    size_t queries = wave->queries.end - wave->queries.first;
    return wave->scores + (group * queries + query - wave->queries.first) * wave->stride;
}

static void score_task(void *job, size_t task) {
    const Wave *wave = job;
    const Attention *index = wave->index;
    size_t heads = group_size(index), group = task / wave->key_runs % index->kv_heads;
    size_t first = wave->queries.first + task / wave->key_runs / index->kv_heads * wave->run_queries;
    Span queries = {first, min_size(first + wave->run_queries, wave->queries.end)};
    Span keys = {task % wave->key_runs * TASK_KEYS, most_scored(wave, queries)};
    keys.end = min_size(keys.end, keys.first + TASK_KEYS);
    if (keys.first >= keys.end) {
        return;
    }
    for (size_t query = queries.first; query < queries.end; query++) {
        memset(scores_of(wave, group, query) + keys.first, 0,
               round_up(keys.end - keys.first, KEY_TILE) * sizeof(float));
    }
    RowBlock block = {.sequence = wave->sequence,
                      .kv_head = group,
                      .first_row = first * heads,
                      .rows = (queries.end - first) * heads,
                      .kernel = choose_kernel(index, rows_per_head(index, wave->sequence))};
    micro_kernels->score_block(index, &block, keys, wave->weights, scores_of(wave, group, first),
                               wave->stride);
}

// An integer in the order of the scores. It is 0 for -infinity and NaN, which are never chosen.
INLINE uint32_t rank_of(float score) {
    // Adding 0 makes the two zeros one.
    float plain = score + 0.0f;
    uint32_t bits;
    memcpy(&bits, &plain, sizeof bits);
    return score > -INFINITY ? bits >> 31 ? ~bits : bits | 0x80000000 : 0;
}

// Fills in the rank of each block that a query sees any of. `ranks` has room for the scores too.
static void rank_blocks(const Wave *wave, size_t group, size_t query, size_t blocks,
                        uint32_t *restrict ranks) {
    const Attributes *attributes = wave->attributes;
    const float *scores = scores_of(wave, group, query);
    size_t scored = keys_scored(wave, query), each = attributes->is_pooled ? 1 : attributes->block;
    for (size_t i = 0; i < scored; i++) {
        ranks[i] = rank_of(scores[i]);
    }
    for (size_t block = each > 1 ? 0 : scored; block < blocks; block++) {
        uint32_t best = 0;
        for (size_t i = block * each, end = min_size(i + each, scored); i < end; i++) {
            best = ranks[i] > best ? ranks[i] : best;
        }
        ranks[block] = best;
    }
    size_t end = position_of(wave, query) / attributes->block + 1;
    for (size_t block = end - min_size(end, attributes->recent); block < min_size(end, blocks); block++) {
        ranks[block] = rank_of(INFINITY);
    }
}

static size_t count_above(const uint32_t *ranks, size_t count, uint32_t bound) {
    uint32_t above = 0;
    for (size_t i = 0; i < count; i++) {
        above += ranks[i] > bound;
    }
    return above;
}

// A rank that the best k reach, and that no other passes. It is found bit by bit, since counting vectorizes.
static uint32_t threshold_of(const uint32_t *ranks, size_t count, size_t k) {
    uint32_t threshold = 0;
    for (uint32_t bit = 0x80000000; bit > 0 && count > k; bit >>= 1) {
        size_t reaching = count_above(ranks, count, (threshold | bit) - 1);
        threshold |= reaching >= k ? bit : 0;
        if (reaching == k) {
            break;
        }
    }
    return threshold;
}

// Lists a block's keys up to `seen`. Returns the end of the list.
static int64_t *list_block(size_t block, size_t size, size_t seen, int64_t *list) {
    for (size_t key = block * size; key < min_size((block + 1) * size, seen); key++) {
        *list++ = (int64_t)key;
    }
    return list;
}

static void choose_task(void *job, size_t task) {
    const Wave *wave = job;
    const Attributes *attributes = wave->attributes;
    const Attention *index = wave->index;
    size_t group = task % index->kv_heads, query = wave->queries.first + task / index->kv_heads;
    size_t seen = keys_seen(wave, query), size = attributes->block, blocks = divide_up(seen, size);
    uint32_t *ranks = allocate(index->call, seen, sizeof(uint32_t));
    if (!ranks) {
        return;
    }
    rank_blocks(wave, group, query, blocks, ranks);
    uint32_t threshold = threshold_of(ranks, blocks, attributes->top_k);
    size_t ties = threshold > 0 ? attributes->top_k - count_above(ranks, blocks, threshold) : 0;
    int64_t *list =
        wave->chosen + ((wave->sequence * index->kv_heads + group) * index->queries + query) * wave->listed;
    int64_t *end = list + wave->listed;
    for (size_t block = 0; block < blocks; block++) {
        if (ranks[block] > threshold || (ranks[block] == threshold && ties > 0)) {
            ties -= ranks[block] == threshold;
            list = list_block(block, size, seen, list);
        }
    }
    list = attributes->has_tail ? list_block(seen / size, size, seen, list) : list;
    while (list < end) {
        *list++ = -1;
    }
    release(ranks);
}

static void choose_for_sequence(Call *call, Wave *wave) {
    size_t queries = wave->index->queries, groups = wave->index->kv_heads;
    wave->stride = round_up(most_scored(wave, (Span){0, queries}), KEY_TILE);
    wave->key_runs = divide_up(wave->stride, TASK_KEYS);
    wave->run_queries = divide_up(TASK_ROWS, group_size(wave->index));
    size_t at_once =
        min_size(round_up(WAVE_SCORES / (groups * wave->stride + 1) + 1, wave->run_queries), queries);
    wave->scores = allocate(call, groups * at_once, wave->stride * sizeof(float));
    for (size_t first = 0; first < queries; first += at_once) {
        size_t count = min_size(at_once, queries - first);
        wave->queries = (Span){first, first + count};
        parallel_for(call, divide_up(count, wave->run_queries) * groups * wave->key_runs, score_task, wave);
        parallel_for(call, count * groups, choose_task, wave);
    }
    release(wave->scores);
}

// Sees the keys that get a score as those of the index's groups, and gives their number.
static size_t view_keys(Call *call, Attention *index, const Tensor *keys) {
    const Attributes *attributes = call->attributes;
    Heads *view = &index->k;
    if (!require(call,
                 keys->rank == 4 && (keys->dims[1] == 1 || keys->dims[1] == index->kv_heads) &&
                     view_heads(keys, index->batch, keys->dims[1], (Span){0}, view),
                 "the index keys do not fit the queries") ||
        !scale_cache(call, view, keys->dims[1], &(Tensor){0}, attributes->has_token_scales) ||
        !require(call, view->size == index->q.size || (view->size > index->q.size && !view->has_token_scales),
                 "the index keys do not have the queries' size")) {
        return 0;
    }
    view->size = index->q.size;
    view->head_stride = keys->dims[1] == 1 ? 0 : view->head_stride;
    size_t each = attributes->is_pooled ? attributes->block : 1, count = keys->dims[2] / each;
    view->data = count > 0 && index->batch > 0 ? vector_at(view, 0, 0, each - 1) : view->data;
    view->token_stride *= each;
    return count;
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor q = input(call, QUERIES), keys = input(call, KEYS), weights = input(call, WEIGHTS);
    Tensor positions = input(call, POSITIONS), ends = input(call, ENDS);
    size_t batch = q.dims[0], heads = q.dims[1], queries = q.dims[2], groups = attributes->groups;
    Attention index = {call,
                       batch,
                       heads,
                       groups,
                       queries,
                       .scale = 1,
                       .is_narrow = attributes->is_narrow,
                       .mod = find_mod(attributes->mod)};
    if (!require(call,
                 q.rank == 4 && view_heads(&q, batch, heads, (Span){0}, &index.q) && groups > 0 &&
                     heads % groups == 0,
                 "the index queries do not divide into their groups") ||
        !require(call, attributes->top_k > 0 && attributes->block > 0, "top_k or block is out of range") ||
        !require(call,
                 ends.count == batch && (!is_given(&positions) || positions.count == batch * queries) &&
                     (!is_given(&weights) || weights.count == batch * heads * queries),
                 "the positions, ends or weights do not fit the queries") ||
        !require(call, index.mod || !attributes->mod, "the mod is not registered")) {
        return;
    }
    size_t scored = view_keys(call, &index, &keys),
           listed = (attributes->top_k + attributes->has_tail) * attributes->block;
    view_operands(&index, FIRST_OPERAND, &scored);
    Wave wave = {attributes,      &index, positions.data, ends.data, weights.data, .capacity = keys.dims[2],
                 .listed = listed};
    wave.chosen = output(call, 0, &(Tensor){.rank = 4, .dims = {batch, groups, queries, listed}});
    Sequence *sequences = allocate(call, batch, sizeof(Sequence));
    index.sequences = sequences;
    for (; wave.sequence < batch && !call->failure; wave.sequence++) {
        sequences[wave.sequence] = (Sequence){.queries = queries, .keys = scored};
        choose_for_sequence(call, &wave);
    }
    release(sequences);
}

// ChooseKeys(queries, keys, the queries' positions, each row's end, weights, a mod's operands...)
const Op choose_keys_op = {
    .name = "ChooseKeys",
    .input_count = FIRST_OPERAND + MAX_OPERANDS,
    .inputs = {FLOAT32, ANY_TYPE, INT64, INT64, FLOAT32},
    .output_count = 1,
    .outputs = {INT64},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
