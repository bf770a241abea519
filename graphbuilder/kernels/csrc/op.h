// What an op needs of onnxruntime: its attributes and tensors, threads, memory, and a way to fail.
#pragma once

#include "common.h"
#include "onnxruntime.h"

enum { MAX_RANK = 8, MAX_INPUTS = 40, MAX_OUTPUTS = 3 };

// An input that was left out has the type ANY_TYPE and no data.
typedef struct {
    ElementType type;
    size_t rank, dims[MAX_RANK], count;
    void *data;
} Tensor;

// What a node has found out about its session's threads, which onnxruntime does not tell.
typedef struct {
    _Atomic size_t calls, most_seen;
} ThreadCensus;

// One run of one node. After a failure, inputs and outputs come back empty and no task starts.
typedef struct {
    OrtKernelContext *context;
    const void *attributes;
    // How many threads to plan for. It guides the size of tasks, and never changes a result.
    size_t threads;
    // Set only in a call that counts its threads.
    ThreadCensus *census;
    _Atomic(OrtStatus *) failure;
} Call;

// Only the first input and output are required. onnxruntime checks the types that are not ANY_TYPE.
typedef struct {
    const char *name;
    size_t input_count, output_count;
    ElementType inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
    size_t attribute_bytes;
    void (*read_attributes)(const OrtKernelInfo *node, void *attributes);
    void (*release_attributes)(void *attributes);
    void (*run)(Call *call);
} Op;

typedef struct {
    int64_t *values;
    size_t count;
} Integers;

// Set as the library is registered.
extern const OrtApi *api;

Call start_call(OrtKernelContext *context, const void *attributes, ThreadCensus *census);

// A missing attribute is 0 or empty, and so is a size outside 0 to INT32_MAX.
int64_t integer_attribute(const OrtKernelInfo *node, const char *name);
size_t size_attribute(const OrtKernelInfo *node, const char *name);
float float_attribute(const OrtKernelInfo *node, const char *name);
void text_attribute(const OrtKernelInfo *node, const char *name, char *text, size_t room);
// Its values are to be freed with `release`.
Integers integers_attribute(const OrtKernelInfo *node, const char *name);

// Fails the call with this message, unless it has failed already. Any thread may call it.
__attribute__((format(printf, 2, 3))) void fail(Call *call, const char *format, ...);

// Fails the call unless `condition` holds. Returns whether the call is still sound.
static inline bool require(Call *call, bool condition, const char *message) {
    if (!condition) {
        fail(call, "%s", message);
    }
    return condition && !call->failure;
}

static inline bool is_given(const Tensor *tensor) { return tensor->type != ANY_TYPE; }

static inline bool has_dims(const Tensor *tensor, size_t rank, const size_t *dims) {
    return is_given(tensor) && tensor->rank == rank && memcmp(tensor->dims, dims, rank * sizeof(size_t)) == 0;
}

Tensor input(Call *call, size_t index);

// Allocates an output with the rank and dims of `shape`, and returns its memory.
void *output(Call *call, size_t index, const Tensor *shape);

// Memory for `count` items, aligned to a cache line, to be freed with `release`. Without it, the call fails.
void *allocate(Call *call, size_t count, size_t item_bytes);
void release(void *memory);

// Runs task(job, 0) to task(job, count - 1) on the session's threads, and waits for them.
void parallel_for(Call *call, size_t count, void (*task)(void *job, size_t index), void *job);

// The same for light work on rows of `width` numbers, of which each task takes enough to be worth its start.
void for_each_row(Call *call, size_t rows, size_t width, void (*work)(const void *job, size_t row),
                  const void *job);
