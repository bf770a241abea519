// Registers the ops with onnxruntime, and carries out op.h on its C API.
#include "op.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "vector.h"

static const Op *const ops[] = {&all_reduce_op,
                                &attention_op,
                                &causal_conv_op,
                                &linear_attention_op,
                                &group_query_attention_ops[0],
                                &group_query_attention_ops[1],
                                &group_query_attention_ops[2],
                                &matmul_op,
                                &moe_op,
                                &rms_norm_op,
                                &swiglu_op};
enum { OP_COUNT = sizeof ops / sizeof ops[0] };

static const OrtApi *api;
static OrtCustomOp registered[OP_COUNT];

// An op with one node's attributes.
typedef struct {
    const Op *op;
    size_t threads;
    max_align_t attributes[];
} Kernel;

// Keeps the call's first failure.
static bool succeeded(Call *call, OrtStatus *status) {
    OrtStatus *none = NULL;
    if (status && !atomic_compare_exchange_strong(&call->failure, &none, status)) {
        api->ReleaseStatus(status);
    }
    return !call->failure;
}

void fail(Call *call, const char *message) { succeeded(call, api->CreateStatus(INVALID_ARGUMENT, message)); }

size_t size_attribute(const OrtKernelInfo *node, const char *name) {
    int64_t value = 0;
    api->ReleaseStatus(api->KernelInfoGetAttribute_int64(node, name, &value));
    return value < 0 || value > INT32_MAX ? 0 : (size_t)value;
}

float float_attribute(const OrtKernelInfo *node, const char *name) {
    float value = 0;
    api->ReleaseStatus(api->KernelInfoGetAttribute_float(node, name, &value));
    return value;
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

void *allocate(Call *call, size_t count, size_t item_bytes) {
    size_t bytes;
    bool fits = !__builtin_mul_overflow(count, item_bytes, &bytes) && bytes < PTRDIFF_MAX;
    void *memory = fits ? aligned_alloc(CACHE_LINE, round_up(max_size(bytes, 1), CACHE_LINE)) : NULL;
    require(call, memory, "there is not enough memory");
    return memory;
}

void parallel_for(Call *call, size_t count, void (*task)(void *job, size_t index), void *job) {
    if (count == 1 && !call->failure) {
        task(job, 0);
    } else if (count > 1 && !call->failure) {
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

static const Op *op_of(const OrtCustomOp *entry) { return ops[entry - registered]; }
static const char *name_of(const OrtCustomOp *entry) { return op_of(entry)->name; }
static const char *provider_of(const OrtCustomOp *entry) { return "CPUExecutionProvider"; }
static size_t input_count(const OrtCustomOp *entry) { return op_of(entry)->input_count; }
static size_t output_count(const OrtCustomOp *entry) { return op_of(entry)->output_count; }
static ElementType input_type(const OrtCustomOp *entry, size_t i) { return op_of(entry)->inputs[i]; }
static ElementType output_type(const OrtCustomOp *entry, size_t i) { return op_of(entry)->outputs[i]; }
static Presence presence(const OrtCustomOp *entry, size_t i) { return i == 0 ? REQUIRED : OPTIONAL; }
static int default_memory(const OrtCustomOp *entry, size_t i) { return 0; }

static OrtStatus *create(const OrtCustomOp *entry, const OrtApi *same_api, const OrtKernelInfo *node,
                         void **created) {
    const Op *op = op_of(entry);
    Kernel *kernel = *created = calloc(1, sizeof(Kernel) + op->attribute_bytes);
    if (!kernel) {
        return api->CreateStatus(INVALID_ARGUMENT, "there is not enough memory");
    }
    kernel->op = op;
    kernel->threads = max_size(size_attribute(node, "threads"), 1);
    if (op->read_attributes) {
        op->read_attributes(node, kernel->attributes);
    }
    return NULL;
}

static OrtStatus *compute(void *created, OrtKernelContext *context) {
    const Kernel *kernel = created;
    Call call = {.context = context, .attributes = kernel->attributes, .threads = kernel->threads};
    kernel->op->run(&call);
    return call.failure;
}

// Every session shares one domain, which lives as long as the process.
static OrtCustomOpDomain *domain;

static OrtStatus *create_domain(void) {
    OrtCustomOpDomain *created = NULL;
    OrtStatus *status = api->CreateCustomOpDomain("graphbuilder.kernels", &created);
    for (size_t i = 0; i < OP_COUNT && !status; i++) {
        registered[i] = (OrtCustomOp){
            // Version 16 has every member that is set here.
            .version = 16,
            .GetName = name_of,
            .GetExecutionProviderType = provider_of,
            .GetInputType = input_type,
            .GetInputTypeCount = input_count,
            .GetOutputType = output_type,
            .GetOutputTypeCount = output_count,
            .GetInputCharacteristic = presence,
            .GetOutputCharacteristic = presence,
            .GetInputMemoryType = default_memory,
            .CreateKernelV2 = create,
            .KernelComputeV2 = compute,
            .KernelDestroy = free,
        };
        status = api->CustomOpDomain_Add(created, &registered[i]);
    }
    domain = status ? NULL : created;
    return status;
}

// onnxruntime calls this once for each session that loads the library.
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    OrtStatus *status = NULL;
    pthread_mutex_lock(&lock);
    if (!domain) {
        api = base->GetApi(API_VERSION);
        status = create_domain();
    }
    pthread_mutex_unlock(&lock);
    return status ? status : api->AddCustomOpDomain(options, domain);
}
