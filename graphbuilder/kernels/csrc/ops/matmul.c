// The MatMul op, and the reading of packed weights. matmul.h has their layout.
#include "micro_kernels.h"

enum { X, FIRST_MATRIX, ROW_BIASES = FIRST_MATRIX + MAX_MATRICES, RESIDUAL, INPUT_COUNT };

typedef struct {
    size_t activation;
    bool is_unrounded;
} Attributes;

// The bits of a weight, and the inputs of a block: a multiple of the least, up to the most.
static const struct {
    size_t bits, least_block, most_block;
} layouts[FORMAT_COUNT] = {
    [INT4_WEIGHTS] = {4, CHUNK, CHUNK},
    [INT8_WEIGHTS] = {8, CHUNK, MAX_BLOCK},
    [BFLOAT16_WEIGHTS] = {16, FLOAT_BLOCK, FLOAT_BLOCK},
    [FLOAT16_WEIGHTS] = {16, FLOAT_BLOCK, FLOAT_BLOCK},
    [FLOAT32_WEIGHTS] = {32, FLOAT_BLOCK, FLOAT_BLOCK},
};

bool open_matrix(Call *call, const Tensor *packed, bool is_unrounded, Matrix *matrix) {
    if (!require(call, packed->type == UINT8 && packed->count >= sizeof(Header), "weights are missing")) {
        return false;
    }
    const Header *header = memcpy(&matrix->header, packed->data, sizeof(Header));
    size_t block = header->block_inputs;
    if (!require(call, header->format < FORMAT_COUNT && block && header->inputs,
                 "the packed weights have no known format") ||
        !require(call,
                 block % (header->is_rotated ? HADAMARD : layouts[header->format].least_block) == 0 &&
                     block <= layouts[header->format].most_block,
                 "the packed weights have a wrong block size")) {
        return false;
    }
    matrix->bits = layouts[header->format].bits;
    bool has_codes = matrix->bits < 16;
    matrix->kernel = has_codes && is_unrounded ? &unrounded_matmul : micro_kernels->matmul[header->format];
    matrix->panels = divide_up(header->outputs, PANEL);
    matrix->blocks = divide_up(header->inputs, block);
    matrix->data = (const uint8_t *)packed->data + sizeof(Header);
    matrix->scale_bytes = !has_codes ? 0 : header->has_zero_points ? 2 * HALVES_BYTES : HALVES_BYTES;
    matrix->block_bytes = matrix->scale_bytes + block * PANEL * matrix->bits / 8;
    matrix->panel_bytes = PANEL_HEAD_BYTES + matrix->blocks * matrix->block_bytes;
    size_t bytes;
    bool overflows = __builtin_mul_overflow(matrix->panels * header->stack, matrix->panel_bytes, &bytes);
    return require(call, !overflows && bytes > 0 && bytes == packed->count - sizeof(Header),
                   "the packed weights do not have the size that their header states");
}

Matrix matrix_in_stack(const Matrix *stack, size_t index) {
    Matrix matrix = *stack;
    matrix.data += index * stack->panels * stack->panel_bytes;
    return matrix;
}

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes =
        (Attributes){size_attribute(node, "activation"), size_attribute(node, "is_unrounded")};
}

// Opens the matrices that are given, and returns how many those are.
static size_t open_matrices(Call *call, size_t inputs, Product *products) {
    const Attributes *attributes = call->attributes;
    for (size_t count = 0; count < MAX_MATRICES; count++) {
        Tensor packed = input(call, FIRST_MATRIX + count);
        Matrix *matrix = &products[count].matrix;
        if ((count > 0 && !is_given(&packed)) ||
            !open_matrix(call, &packed, attributes->is_unrounded, matrix) ||
            !require(call, matrix->header.inputs == inputs, "x does not have the weights' width")) {
            return count;
        }
    }
    return MAX_MATRICES;
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor x = input(call, X), row_biases = input(call, ROW_BIASES), residual = input(call, RESIDUAL), y = x;
    if (!require(call, x.rank > 0, "x has no axes")) {
        return;
    }
    Product products[MAX_MATRICES];
    size_t inputs = x.dims[x.rank - 1], count = open_matrices(call, inputs, products), width = 0;
    for (size_t i = 0; i < count; i++) {
        width += products[i].matrix.header.outputs;
    }
    size_t rows = x.count / max_size(inputs, 1);
    y.dims[x.rank - 1] = width;
    require(call, attributes->activation < ACTIVATION_COUNT, "the activation is unknown");
    require(call, !is_given(&row_biases) || row_biases.count == rows, "there must be one bias for each row");
    require(call, !is_given(&residual) || has_dims(&residual, y.rank, y.dims),
            "the residual does not have the shape of the product");
    y.data = output(call, 0, &y);
    if (call->failure || rows == 0) {
        return;
    }
    for (size_t i = 0, first = 0; i < count; first += products[i++].matrix.header.outputs) {
        products[i] = (Product){.matrix = products[i].matrix,
                                .rows = rows,
                                .x = x.data,
                                .row_biases = row_biases.data,
                                .residual = residual.data ? (const float *)residual.data + first : NULL,
                                .activation = (Activation)attributes->activation,
                                .y = (float *)y.data + first,
                                .y_stride = width};
    }
    multiply_all(call, products, count);
}

// MatMul(x, packed..., row biases, residual): a Product for each matrix, joined along the last axis.
const Op matmul_op = {
    .name = "MatMul",
    .input_count = INPUT_COUNT,
    .inputs = {FLOAT32, UINT8, UINT8, UINT8, UINT8, FLOAT32, FLOAT32},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
