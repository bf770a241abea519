// Carries out op.h on onnxruntime's C API.
#include "op.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

const OrtApi *api;

// Calls number 1, 2, 4, 8 and so on plan for more threads than they have seen, and count those that come.
Call start_call(OrtKernelContext *context, const void *attributes, ThreadCensus *census) {
    enum { GROWTH = 8 };
    size_t number = ++census->calls, seen = max_size(census->most_seen, 1);
    bool counts = (number & (number - 1)) == 0;
    return (Call){.context = context,
                  .attributes = attributes,
                  .threads = counts ? GROWTH * seen : seen,
                  .census = counts ? census : NULL};
}

// Keeps the call's first failure.
static bool succeeded(Call *call, OrtStatus *status) {
    OrtStatus *none = NULL;
    if (status && !atomic_compare_exchange_strong(&call->failure, &none, status)) {
        api->ReleaseStatus(status);
    }
    return !call->failure;
}

void fail(Call *call, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    succeeded(call, api->CreateStatus(INVALID_ARGUMENT, message));
}

// Windows has no aligned_alloc. The byte before the result says how far back the allocation starts.
static void *allocate_aligned(size_t count, size_t item_bytes) {
    size_t bytes;
    bool fits = !__builtin_mul_overflow(count, item_bytes, &bytes) && bytes < PTRDIFF_MAX;
    uint8_t *start = fits ? malloc(bytes + CACHE_LINE) : NULL;
    if (!start) {
        return NULL;
    }
    uint8_t gap = CACHE_LINE - (uintptr_t)start % CACHE_LINE;
    start[gap - 1] = gap;
    return start + gap;
}

void *allocate(Call *call, size_t count, size_t item_bytes) {
    void *memory = allocate_aligned(count, item_bytes);
    require(call, memory, "there is not enough memory");
    return memory;
}

void release(void *memory) {
    uint8_t *bytes = memory;
    free(bytes ? bytes - bytes[-1] : NULL);
}

int64_t integer_attribute(const OrtKernelInfo *node, const char *name) {
    int64_t value = 0;
    api->ReleaseStatus(api->KernelInfoGetAttribute_int64(node, name, &value));
    return value;
}

size_t size_attribute(const OrtKernelInfo *node, const char *name) {
    int64_t value = integer_attribute(node, name);
    return value < 0 || value > INT32_MAX ? 0 : (size_t)value;
}

float float_attribute(const OrtKernelInfo *node, const char *name) {
    float value = 0;
    api->ReleaseStatus(api->KernelInfoGetAttribute_float(node, name, &value));
    return value;
}

void text_attribute(const OrtKernelInfo *node, const char *name, char *text, size_t room) {
    text[0] = 0;
    api->ReleaseStatus(api->KernelInfoGetAttribute_string(node, name, text, &room));
}

Integers integers_attribute(const OrtKernelInfo *node, const char *name) {
    size_t count = 0;
    api->ReleaseStatus(api->KernelInfoGetAttributeArray_int64(node, name, NULL, &count));
    int64_t *values = allocate_aligned(count, sizeof(int64_t));
    api->ReleaseStatus(api->KernelInfoGetAttributeArray_int64(node, name, values, &count));
    return (Integers){values, values ? count : 0};
}

static bool read_shape(Call *call, const OrtTensorInfo *info, Tensor *tensor) {
    int64_t dims[MAX_RANK];
    if (!succeeded(call, api->GetTensorElementType(info, &tensor->type)) ||
        !succeeded(call, api->GetDimensionsCount(info, &tensor->rank)) ||
        !require(call, tensor->rank <= MAX_RANK, "an input has more than 8 axes") ||
        !succeeded(call, api->GetDimensions(info, dims, tensor->rank))) {
        return false;
    }
    tensor->count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        tensor->dims[axis] = (size_t)dims[axis];
        tensor->count *= tensor->dims[axis];
    }
    return true;
}

Tensor input(Call *call, size_t index) {
    Tensor tensor = {0};
    size_t count = 0;
    const OrtValue *value = NULL;
    OrtTensorInfo *info = NULL;
    if (!succeeded(call, api->KernelContext_GetInputCount(call->context, &count)) || index >= count ||
        !succeeded(call, api->KernelContext_GetInput(call->context, index, &value)) || !value ||
        !succeeded(call, api->GetTensorTypeAndShape(value, &info))) {
        return tensor;
    }
    bool is_read =
        read_shape(call, info, &tensor) && succeeded(call, api->GetTensorMutableData(value, &tensor.data));
    api->ReleaseTensorTypeAndShapeInfo(info);
    return is_read ? tensor : (Tensor){0};
}

void *output(Call *call, size_t index, const Tensor *shape) {
    int64_t dims[MAX_RANK] = {0};
    for (size_t axis = 0; axis < shape->rank; axis++) {
        dims[axis] = (int64_t)shape->dims[axis];
    }
    OrtValue *value = NULL;
    void *data = NULL;
    if (!call->failure &&
        succeeded(call, api->KernelContext_GetOutput(call->context, index, dims, shape->rank, &value)) &&
        require(call, value, "the node lacks an output")) {
        succeeded(call, api->GetTensorMutableData(value, &data));
    }
    return data;
}

typedef struct {
    void (*task)(void *job, size_t index);
    void *job;
    size_t number;
    atomic_size_t threads;
} CountedTasks;

static void run_counted(void *given, size_t index) {
    static _Thread_local size_t last_joined;
    CountedTasks *tasks = given;
    if (last_joined != tasks->number) {
        last_joined = tasks->number;
        tasks->threads++;
    }
    tasks->task(tasks->job, index);
}

void parallel_for(Call *call, size_t count, void (*task)(void *job, size_t index), void *job) {
    static atomic_size_t loops_counted;
    if (call->failure || count == 0) {
        return;
    }
    if (count == 1) {
        task(job, 0);
    } else if (call->census) {
        CountedTasks tasks = {task, job, ++loops_counted, 0};
        succeeded(call, api->KernelContext_ParallelFor(call->context, run_counted, count, 0, &tasks));
        call->census->most_seen = max_size(call->census->most_seen, tasks.threads);
    } else {
        succeeded(call, api->KernelContext_ParallelFor(call->context, task, count, 0, job));
    }
}

typedef struct {
    void (*work)(const void *job, size_t row);
    const void *job;
    size_t rows, task_rows;
} RowTasks;

static void run_rows(void *given, size_t task) {
    const RowTasks *tasks = given;
    for (size_t row = task * tasks->task_rows; row < min_size((task + 1) * tasks->task_rows, tasks->rows);
         row++) {
        tasks->work(tasks->job, row);
    }
}

void for_each_row(Call *call, size_t rows, size_t width, void (*work)(const void *job, size_t row),
                  const void *job) {
    enum { TASK_NUMBERS = 1 << 14 };
    RowTasks tasks = {work, job, rows, divide_up(TASK_NUMBERS, max_size(width, 1))};
    parallel_for(call, divide_up(rows, tasks.task_rows), run_rows, &tasks);
}
