// Chooses the micro-kernels for this processor, and registers the ops with onnxruntime.
//
// The files in this folder run on any processor of their platform. Those in ops/ run only after this choice.
#include "library.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "system.h"

static const Op *const ops[] = {&all_gather_op,
                                &all_reduce_op,
                                &all_to_all_op,
                                &attention_op,
                                &begin_step_op,
                                &cache_write_op,
                                &causal_conv_op,
                                &choose_keys_op,
                                &end_step_op,
                                &group_query_attention_ops[0],
                                &group_query_attention_ops[1],
                                &group_query_attention_ops[2],
                                &group_query_attention_ops[3],
                                &layer_norm_op,
                                &linear_attention_op,
                                &matmul_op,
                                &moe_op,
                                &receive_op,
                                &rms_norm_op,
                                &rotary_op,
                                &send_op,
                                &shift_start_op,
                                &shift_wait_op,
                                &swiglu_op};
enum { OP_COUNT = sizeof ops / sizeof ops[0] };

const MicroKernels *micro_kernels;
static OrtCustomOp registered[OP_COUNT];

// An op with one node's attributes.
typedef struct {
    const Op *op;
    ThreadCensus census;
    max_align_t attributes[];
} Kernel;

static OrtStatus *error(const char *message) { return api->CreateStatus(INVALID_ARGUMENT, message); }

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
    if (integer_attribute(node, "library") != contents.id) {
        return error(
            "this graph was not packed with this library; register the one from the graph's own folder");
    }
    const Op *op = op_of(entry);
    Kernel *kernel = *created = calloc(1, sizeof(Kernel) + op->attribute_bytes);
    if (!kernel) {
        return error("there is not enough memory");
    }
    kernel->op = op;
    if (op->read_attributes) {
        op->read_attributes(node, kernel->attributes);
    }
    return NULL;
}

static OrtStatus *compute(void *created, OrtKernelContext *context) {
    Kernel *kernel = created;
    Call call = start_call(context, kernel->attributes, &kernel->census);
    kernel->op->run(&call);
    return call.failure;
}

static void destroy(void *created) {
    Kernel *kernel = created;
    if (kernel && kernel->op->release_attributes) {
        kernel->op->release_attributes(kernel->attributes);
    }
    free(kernel);
}

// The fastest that this processor has, unless $GRAPHBUILDER_ISA names one.
static OrtStatus *choose_micro_kernels(void) {
    const char *named = getenv("GRAPHBUILDER_ISA");
    bool is_named = named && *named && contents.instruction_sets[1].name;
    unsigned features = processor_features();
    for (const InstructionSet *each = contents.instruction_sets; each->name; each++) {
        if ((each->features & features) == each->features && (!is_named || strcmp(named, each->name) == 0)) {
            micro_kernels = each->kernels;
            return NULL;
        }
    }
    return error(is_named
                     ? "GRAPHBUILDER_ISA names no instruction set that this processor and this library have"
                     : "this processor is too old for graphbuilder's kernels, which need AVX2 with FMA, or "
                       "Arm's dot-product instructions");
}

// Every session shares one domain, which lives as long as the library.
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
            .KernelDestroy = destroy,
        };
        status = api->CustomOpDomain_Add(created, &registered[i]);
    }
    domain = status ? NULL : created;
    return status;
}

// onnxruntime calls this once for each session that loads the library.
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static atomic_flag is_registering = ATOMIC_FLAG_INIT;
    OrtStatus *status = NULL;
    lock(&is_registering);
    if (!domain) {
        api = base->GetApi(API_VERSION);
        status = choose_micro_kernels();
        status = status ? status : create_domain();
    }
    unlock(&is_registering);
    return status ? status : api->AddCustomOpDomain(options, domain);
}
