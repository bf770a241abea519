// The MatMul op, and how a product is shared among threads. matmul.h has the layout of the weights.
#include "micro_kernels.h"
#include "vector.h"

enum {
    // With more tiles than this, arithmetic is the limit and not memory.
    FEW_TILES = 3,
    // A task that is bound by arithmetic takes this many rows, so that they stay in the cache.
    TASK_ROWS = 264,
    // A task that is bound by memory reads at least this much, since each one starts its streams cold.
    TASK_BYTES = 1 << 20,
};

// One matrix's part in a product.
typedef struct {
    const Matrix *matrix;
    size_t tiles, first_output;
    uint8_t *activations;
    // Its tasks form a grid, over runs of panels and runs of rows.
    size_t panel_runs, row_runs;
} Part;

typedef struct {
    Call *call;
    const float *x, *row_biases;
    float *y;
    size_t rows, width, part_count;
    Part parts[MAX_MATRICES];
} Product;

// The bits of a weight, and the inputs of a block: a multiple of the least, up to the most.
static const struct {
    size_t bits, least_block, most_block;
} layouts[FORMAT_COUNT] = {
    [INT4_WEIGHTS] = {4, CHUNK, CHUNK},
    [INT8_WEIGHTS] = {8, CHUNK, MAX_BLOCK},
    [BFLOAT16_WEIGHTS] = {16, HALF_BLOCK, HALF_BLOCK},
    [FLOAT16_WEIGHTS] = {16, HALF_BLOCK, HALF_BLOCK},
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
    matrix->row_bytes =
        matrix->blocks * block / matrix->kernel->prepared_inputs * matrix->kernel->prepared_bytes;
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

static size_t first_row_of(const Part *part, size_t tile) { return tile * part->matrix->kernel->tile_rows; }

static size_t rows_of(const Product *product, const Part *part, size_t tile) {
    return min_size(part->matrix->kernel->tile_rows, product->rows - first_row_of(part, tile));
}

static void *activations_of(const Part *part, size_t tile) {
    return part->activations + first_row_of(part, tile) * part->matrix->row_bytes;
}

static void prepare_tile(void *job, size_t tile) {
    const Product *product = job;
    for (const Part *part = product->parts; part < product->parts + product->part_count; part++) {
        if (tile < part->tiles) {
            const float *x = product->x + first_row_of(part, tile) * part->matrix->header.inputs;
            part->matrix->kernel->prepare(part->matrix, x, rows_of(product, part, tile),
                                          activations_of(part, tile));
        }
    }
}

static float *outputs_of(const Product *product, const Part *part, size_t panel, size_t tile) {
    return product->y + first_row_of(part, tile) * product->width + part->first_output + panel * PANEL;
}

static void write_outputs(const Product *product, const Part *part, size_t panel, size_t tile,
                          const Sums *sums) {
    const uint8_t *scales = part->matrix->data + panel * part->matrix->panel_bytes;
    const uint8_t *biases = scales + sizeof(float[PANEL]);
    size_t count = min_size(PANEL, part->matrix->header.outputs - panel * PANEL);
    float *y = outputs_of(product, part, panel, tile);
    for (size_t row = 0, rows = rows_of(product, part, tile); row < rows; row++, y += product->width) {
        float spare[PANEL], *to = count == PANEL ? y : spare;
        float row_bias = product->row_biases ? product->row_biases[first_row_of(part, tile) + row] : 0;
        UNROLL for (size_t i = 0; i < PANEL; i += LANES) {
            size_t at = i * sizeof(float);
            store(to + i,
                  multiply_add(load(sums->rows[row] + i), load(scales + at), load(biases + at)) + row_bias);
        }
        if (count < PANEL) {
            memcpy(y, spare, count * sizeof(float));
        }
    }
}

static const uint8_t *blocks_of(const Matrix *matrix, size_t panel) {
    return matrix->data + panel * matrix->panel_bytes + PANEL_HEAD_BYTES;
}

// For few rows: cuts the panels into STREAMS runs, and walks through all of them at once.
static void stream_panels(const Product *product, const Part *part, size_t first, size_t end) {
    const Matrix *matrix = part->matrix;
    size_t run = divide_up(end - first, STREAMS);
    for (size_t panel = first; panel < first + run; panel++) {
        Panels panels = {.blocks = blocks_of(matrix, panel),
                         .count = divide_up(end - panel, run),
                         .stride = run * matrix->panel_bytes};
        for (size_t tile = 0; tile < part->tiles; tile++) {
            Sums sums[STREAMS];
            matrix->kernel->multiply(matrix, panels, activations_of(part, tile), rows_of(product, part, tile),
                                     sums);
            for (size_t i = 0; i < panels.count; i++) {
                write_outputs(product, part, panel + i * run, tile, &sums[i]);
            }
        }
    }
}

// For many rows: each panel stays in the cache while the tiles pass by.
static void sweep_panels(const Product *product, const Part *part, size_t first, size_t end, size_t row_run) {
    const Matrix *matrix = part->matrix;
    const MatmulKernel *kernel = matrix->kernel;
    size_t unpacked_bytes = 2 * matrix->panel_bytes, end_tile = part->tiles * (row_run + 1) / part->row_runs;
    uint8_t *unpacked =
        kernel->unpack ? allocate(product->call, kernel->panels_at_once, unpacked_bytes) : NULL;
    Multiply *multiply = unpacked ? kernel->multiply_unpacked : kernel->multiply;
    for (size_t panel = first; panel < end; panel += kernel->panels_at_once) {
        Panels panels = {blocks_of(matrix, panel), min_size(kernel->panels_at_once, end - panel),
                         matrix->panel_bytes};
        if (unpacked) {
            for (size_t i = 0; i < panels.count; i++) {
                kernel->unpack(matrix, blocks_of(matrix, panel + i), unpacked + i * unpacked_bytes);
            }
            panels = (Panels){unpacked, panels.count, unpacked_bytes};
        }
        for (size_t tile = part->tiles * row_run / part->row_runs; tile < end_tile; tile++) {
            // Each row's outputs lie in another line, which the processor would not foresee.
            for (size_t row = 0; row < rows_of(product, part, tile); row++) {
                prefetch(outputs_of(product, part, panel, tile), row * product->width * sizeof(float),
                         CACHE_LINE);
            }
            Sums sums[STREAMS];
            multiply(matrix, panels, activations_of(part, tile), rows_of(product, part, tile), sums);
            for (size_t i = 0; i < panels.count; i++) {
                write_outputs(product, part, panel + i, tile, &sums[i]);
            }
        }
    }
    release(unpacked);
}

static size_t panel_groups(const Matrix *matrix) {
    return divide_up(matrix->panels, matrix->kernel->panels_at_once);
}

static size_t first_panel_of(const Part *part, size_t run) {
    const Matrix *matrix = part->matrix;
    return min_size(panel_groups(matrix) * run / part->panel_runs * matrix->kernel->panels_at_once,
                    matrix->panels);
}

// Tasks are dealt to the parts in turn. onnxruntime gives each thread a run of tasks, and so a share of each.
static void multiply_task(void *job, size_t task) {
    const Product *product = job;
    const Part *part = &product->parts[task % product->part_count];
    size_t place = task / product->part_count;
    size_t panel_run = place % part->panel_runs, row_run = place / part->panel_runs;
    size_t first = first_panel_of(part, panel_run), end = first_panel_of(part, panel_run + 1);
    if (row_run >= part->row_runs) {
        return;
    }
    if (part->tiles <= FEW_TILES) {
        stream_panels(product, part, first, end);
    } else {
        sweep_panels(product, part, first, end, row_run);
    }
}

static Part plan_part(Call *call, const Matrix *matrix, size_t rows, size_t first_output) {
    Part part = {.matrix = matrix, .first_output = first_output, .row_runs = divide_up(rows, TASK_ROWS)};
    part.tiles = divide_up(rows, matrix->kernel->tile_rows);
    part.activations = allocate(call, first_row_of(&part, part.tiles), matrix->row_bytes);
    size_t tasks_by_memory =
        round_up(divide_up(matrix->panels * matrix->panel_bytes, TASK_BYTES), call->threads);
    part.panel_runs =
        min_size(panel_groups(matrix), part.tiles <= FEW_TILES ? tasks_by_memory : 32 * call->threads);
    return part;
}

void matmul(Call *call, const Matrix *matrices, size_t count, const float *x, size_t rows,
            const float *row_biases, float *y) {
    Product product = {
        .call = call, .x = x, .row_biases = row_biases, .y = y, .rows = rows, .part_count = count};
    size_t tiles = 0, tasks = 0;
    for (size_t i = 0; i < count; i++) {
        Part part = product.parts[i] = plan_part(call, &matrices[i], rows, product.width);
        product.width += matrices[i].header.outputs;
        tiles = max_size(tiles, part.tiles);
        tasks = max_size(tasks, part.panel_runs * part.row_runs);
    }
    parallel_for(call, tiles, prepare_tile, &product);
    parallel_for(call, tasks * count, multiply_task, &product);
    for (size_t i = 0; i < count; i++) {
        release(product.parts[i].activations);
    }
}

static void read_attributes(const OrtKernelInfo *node, void *is_unrounded) {
    *(bool *)is_unrounded = size_attribute(node, "is_unrounded");
}

static void run(Call *call) {
    Tensor x = input(call, 0), y = x;
    if (!require(call, x.rank > 0, "x has no axes")) {
        return;
    }
    Matrix matrices[MAX_MATRICES];
    size_t count = 0, inputs = x.dims[x.rank - 1];
    y.dims[x.rank - 1] = 0;
    for (; count < MAX_MATRICES; count++) {
        Tensor packed = input(call, 1 + count);
        if (count > 0 && !is_given(&packed)) {
            break;
        }
        if (!open_matrix(call, &packed, *(const bool *)call->attributes, &matrices[count]) ||
            !require(call, matrices[count].header.inputs == inputs, "x does not have the weights' width")) {
            return;
        }
        y.dims[x.rank - 1] += matrices[count].header.outputs;
    }
    Tensor row_biases = input(call, 1 + MAX_MATRICES);
    y.data = output(call, 0, &y);
    if (require(call, !is_given(&row_biases) || row_biases.count == x.count / inputs,
                "there must be one bias for each row") &&
        x.count > 0) {
        matmul(call, matrices, count, x.data, x.count / inputs, row_biases.data, y.data);
    }
}

// MatMul(x, packed..., row biases): x times each matrix, with the results joined along the last axis.
const Op matmul_op = {
    .name = "MatMul",
    .input_count = 2 + MAX_MATRICES,
    .inputs = {FLOAT32, UINT8, UINT8, UINT8, UINT8, FLOAT32},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(bool),
    .read_attributes = read_attributes,
    .run = run,
};
