// Generates tokens greedily from a packed language model with a static cache, alone or under mpiexec.
//
//   cc generate.c -lonnxruntime -o generate
//   mpiexec -n 2 ./generate PACKED_FOLDER NEW_TOKENS ID ID ...
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

#ifdef _WIN32
#define LIBRARY "graphbuilder.dll"
#else
#define LIBRARY "libgraphbuilder.so"
#endif

enum { PATH_LENGTH = 4096 };
static const OrtApi *ort;
static OrtAllocator *allocator;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

static const ORTCHAR_T *path_to(const char *folder, const char *name) {
    static char path[PATH_LENGTH];
    snprintf(path, sizeof path, "%s/%s", folder, name);
#ifdef _WIN32
    static wchar_t wide[PATH_LENGTH];
    mbstowcs(wide, path, PATH_LENGTH);
    return wide;
#else
    return path;
#endif
}

// What the launcher has put into one of these variables: MPICH's, or Open MPI's.
static int from_launcher(const char *mpich, const char *open_mpi) {
    const char *value = getenv(mpich) ? getenv(mpich) : getenv(open_mpi);
    return value ? atoi(value) : 0;
}

static void bind_input(OrtIoBinding *binding, const char *name, ONNXTensorElementDataType type,
                       const int64_t *shape, size_t rank, const void *numbers) {
    OrtValue *value;
    void *data;
    check(ort->CreateTensorAsOrtValue(allocator, shape, rank, type, &value));
    check(ort->GetTensorMutableData(value, &data));
    memcpy(data, numbers, (size_t)shape[rank - 1] * (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 ? 4 : 8));
    check(ort->BindInput(binding, name, value));
    ort->ReleaseValue(value);
}

// Each cache starts as zeros, and is both an input and an output, so that it is updated in place.
static void bind_caches(OrtSession *session, OrtIoBinding *binding, int64_t capacity) {
    size_t count;
    check(ort->SessionGetInputCount(session, &count));
    for (size_t i = 0; i < count; i++) {
        char *name, present[256];
        check(ort->SessionGetInputName(session, i, allocator, &name));
        if (strchr(name, '.')) {
            OrtTypeInfo *info;
            const OrtTensorTypeAndShapeInfo *tensor;
            ONNXTensorElementDataType type;
            int64_t shape[4];
            check(ort->SessionGetInputTypeInfo(session, i, &info));
            check(ort->CastTypeInfoToTensorInfo(info, &tensor));
            check(ort->GetTensorElementType(tensor, &type));
            check(ort->GetDimensions(tensor, shape, 4));
            shape[0] = 1;
            shape[2] = shape[2] < 0 ? capacity : shape[2];
            OrtValue *cache;
            void *data;
            size_t bytes;
            check(ort->CreateTensorAsOrtValue(allocator, shape, 4, type, &cache));
            check(ort->GetTensorMutableData(cache, &data));
            check(ort->GetTensorSizeInBytes(cache, &bytes));
            memset(data, 0, bytes);
            snprintf(present, sizeof present, "present%s", strchr(name, '.'));
            check(ort->BindInput(binding, name, cache));
            check(ort->BindOutput(binding, present, cache));
            ort->ReleaseValue(cache);
            ort->ReleaseTypeInfo(info);
        }
        allocator->Free(allocator, name);
    }
}

// The logits were bound first, so they are the first output.
static int64_t likeliest_token(OrtIoBinding *binding) {
    OrtValue **outputs;
    size_t count, bytes, best = 0;
    float *logits;
    check(ort->GetBoundOutputValues(binding, allocator, &outputs, &count));
    check(ort->GetTensorMutableData(outputs[0], (void **)&logits));
    check(ort->GetTensorSizeInBytes(outputs[0], &bytes));
    for (size_t token = 0; token < bytes / sizeof(float); token++) {
        best = logits[token] > logits[best] ? token : best;
    }
    for (size_t i = 0; i < count; i++) {
        ort->ReleaseValue(outputs[i]);
    }
    allocator->Free(allocator, outputs);
    return (int64_t)best;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s PACKED_FOLDER NEW_TOKENS ID ID ...\n", argv[0]);
        return 2;
    }
    int rank = from_launcher("PMI_RANK", "OMPI_COMM_WORLD_RANK");
    char graph[32] = "model.onnx";
    if (from_launcher("PMI_SIZE", "OMPI_COMM_WORLD_SIZE") > 1) {
        snprintf(graph, sizeof graph, "rank%d.onnx", rank);
    }
    int64_t new_tokens = atoi(argv[2]), count = argc - 3, past = 0, *ids = calloc((size_t)count, sizeof *ids);
    for (int64_t i = 0; i < count; i++) {
        ids[i] = atoi(argv[3 + i]);
    }

    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtIoBinding *binding;
    const OrtMemoryInfo *host;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "generate", &env));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->AllocatorGetInfo(allocator, &host));
    check(ort->CreateSessionOptions(&options));
    // The one line that a packed folder adds to a host.
    check(ort->RegisterCustomOpsLibrary_V2(options, path_to(argv[1], LIBRARY)));
    check(ort->CreateSession(env, path_to(argv[1], graph), options, &session));
    check(ort->CreateIoBinding(session, &binding));
    check(ort->BindOutputToDevice(binding, "logits", host));
    bind_caches(session, binding, count + new_tokens);

    const ONNXTensorElementDataType int64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    const int64_t ones[] = {1, 1};
    for (int64_t step = 0; step < new_tokens; step++) {
        bind_input(binding, "input_ids", int64, (int64_t[]){1, count}, 2, ids);
        bind_input(binding, "past_lengths", int64, ones, 1, &past);
        bind_input(binding, "lengths", int64, ones, 1, &count);
        bind_input(binding, "logit_positions", int64, ones, 2, &(int64_t){count - 1});
        bind_input(binding, "total_length", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, ones, 1,
                   &(int32_t){(int32_t)(past + count)});
        check(ort->RunWithBinding(session, NULL, binding));
        ids[0] = likeliest_token(binding);
        past += count;
        count = 1;
        if (rank == 0) {
            printf("%d%c", (int)ids[0], step + 1 < new_tokens ? ' ' : '\n');
        }
    }
    ort->ReleaseIoBinding(binding);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    free(ids);
    return 0;
}
