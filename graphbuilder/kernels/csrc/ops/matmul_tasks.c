// Shares products among threads, and finishes their sums. matmul.h has the layout of the weights.
#include "elementary.h"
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

// One product, with the kernel that suits its rows.
typedef struct {
    const Product *product;
    Matrix matrix;
    size_t tiles, tile_bytes;
    uint8_t *activations;
    bool has_few_rows;
    // Its tasks form a grid, over runs of panels and runs of rows.
    size_t panel_runs, row_runs;
} Part;

// Tasks are dealt to the parts in turn. onnxruntime gives each thread a run of tasks, and so a share of each.
typedef struct {
    Call *call;
    Part *parts;
    size_t count;
} Plan;

static size_t first_row_of(const Part *part, size_t tile) { return tile * part->matrix.kernel->tile_rows; }

static size_t rows_of(const Part *part, size_t tile) {
    return min_size(part->matrix.kernel->tile_rows, part->product->rows - first_row_of(part, tile));
}

static void *activations_of(const Part *part, size_t tile) {
    return part->activations + tile * part->tile_bytes;
}

static void prepare_tile(const void *job, size_t index) {
    const Plan *plan = job;
    const Part *part = &plan->parts[index % plan->count];
    size_t tile = index / plan->count;
    if (tile < part->tiles) {
        const float *x = part->product->x + first_row_of(part, tile) * part->matrix.header.inputs;
        part->matrix.kernel->prepare(&part->matrix, x, rows_of(part, tile), activations_of(part, tile));
    }
}

static void activate(Activation activation, float *x, size_t count) {
    for (size_t i = 0; i < count && activation == RELU; i++) {
        x[i] = x[i] < 0 ? 0 : x[i];
    }
    for (size_t i = 0; i < count && activation == SILU; i++) {
        x[i] *= sigmoid(x[i]);
    }
    for (size_t i = 0; i < count && activation == GELU; i++) {
        x[i] = gelu(x[i]);
    }
    for (size_t i = 0; i < count && activation == TANH_GELU; i++) {
        x[i] = tanh_gelu(x[i]);
    }
}

// Where a tile's outputs of a panel start, in y and in the residual.
static size_t first_output_of(const Part *part, size_t panel, size_t tile) {
    return first_row_of(part, tile) * part->product->y_stride + panel * PANEL;
}

INLINE void write_row(size_t count, const float *sums, const float *residual, float *y) {
    if (count == PANEL) {
        UNROLL for (size_t i = 0; i < PANEL; i += LANES) {
            store(y + i, residual ? load(sums + i) + load(residual + i) : load(sums + i));
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        y[i] = residual ? sums[i] + residual[i] : sums[i];
    }
}

// It overwrites `sums`.
static void write_outputs(const Part *part, size_t panel, size_t tile, Sums *sums) {
    const Product *product = part->product;
    const float *scales = (const float *)(part->matrix.data + panel * part->matrix.panel_bytes);
    size_t count = min_size(PANEL, part->matrix.header.outputs - panel * PANEL), rows = rows_of(part, tile);
    for (size_t row = 0; row < rows; row++) {
        float *own = sums->rows[row];
        float row_bias = product->row_biases ? product->row_biases[first_row_of(part, tile) + row] : 0;
        UNROLL for (size_t i = 0; i < PANEL; i += LANES) {
            store(own + i,
                  multiply_add(load(own + i), load(scales + i), load(scales + PANEL + i)) + row_bias);
        }
    }
    if (product->activation != NO_ACTIVATION) {
        activate(product->activation, (float *)sums, rows * PANEL);
    }
    for (size_t row = 0, at = first_output_of(part, panel, tile); row < rows;
         row++, at += product->y_stride) {
        write_row(count, sums->rows[row], product->residual ? product->residual + at : NULL, product->y + at);
    }
}

// Each row's outputs lie in another line, which the processor would not foresee.
static void prefetch_outputs(const Part *part, size_t panel, size_t tile) {
    const Product *product = part->product;
    size_t at = first_output_of(part, panel, tile);
    for (size_t left = rows_of(part, tile); left > 0; left--, at += product->y_stride) {
        prefetch(product->y, at * sizeof(float), CACHE_LINE);
        if (product->residual) {
            prefetch(product->residual, at * sizeof(float), CACHE_LINE);
        }
    }
}

static const uint8_t *blocks_of(const Matrix *matrix, size_t panel) {
    return matrix->data + panel * matrix->panel_bytes + PANEL_HEAD_BYTES;
}

// For few rows: cuts the panels into STREAMS runs, and walks through all of them at once.
static void stream_panels(const Part *part, size_t first, size_t end) {
    const Matrix *matrix = &part->matrix;
    size_t run = divide_up(end - first, STREAMS);
    for (size_t panel = first; panel < first + run; panel++) {
        Panels panels = {.blocks = blocks_of(matrix, panel),
                         .count = divide_up(end - panel, run),
                         .stride = run * matrix->panel_bytes};
        for (size_t tile = 0; tile < part->tiles; tile++) {
            Sums sums[STREAMS];
            matrix->kernel->multiply(matrix, panels, activations_of(part, tile), rows_of(part, tile), sums);
            for (size_t i = 0; i < panels.count; i++) {
                write_outputs(part, panel + i * run, tile, &sums[i]);
            }
        }
    }
}

// For many rows: each panel stays in the cache while the tiles pass by.
static void sweep_panels(Call *call, const Part *part, size_t first, size_t end, size_t row_run) {
    const Matrix *matrix = &part->matrix;
    const MatmulKernel *kernel = matrix->kernel;
    size_t unpacked_bytes = count_steps(matrix) * kernel->unpacked_bytes;
    size_t end_tile = part->tiles * (row_run + 1) / part->row_runs;
    uint8_t *unpacked = kernel->unpack ? allocate(call, kernel->panels_at_once, unpacked_bytes) : NULL;
    Multiply *multiply = unpacked ? kernel->multiply_unpacked : kernel->multiply;
    for (size_t panel = first; panel < end && !call->failure; panel += kernel->panels_at_once) {
        Panels panels = {blocks_of(matrix, panel), min_size(kernel->panels_at_once, end - panel),
                         matrix->panel_bytes};
        if (unpacked) {
            for (size_t i = 0; i < panels.count; i++) {
                kernel->unpack(matrix, blocks_of(matrix, panel + i), unpacked + i * unpacked_bytes);
            }
            panels = (Panels){unpacked, panels.count, unpacked_bytes};
        }
        for (size_t tile = part->tiles * row_run / part->row_runs; tile < end_tile; tile++) {
            Sums sums[STREAMS];
            prefetch_outputs(part, panel, tile);
            multiply(matrix, panels, activations_of(part, tile), rows_of(part, tile), sums);
            for (size_t i = 0; i < panels.count; i++) {
                write_outputs(part, panel + i, tile, &sums[i]);
            }
        }
    }
    release(unpacked);
}

static size_t panel_groups(const Matrix *matrix) {
    return divide_up(matrix->panels, matrix->kernel->panels_at_once);
}

static size_t first_panel_of(const Part *part, size_t run) {
    const Matrix *matrix = &part->matrix;
    return min_size(panel_groups(matrix) * run / part->panel_runs * matrix->kernel->panels_at_once,
                    matrix->panels);
}

static void multiply_task(void *job, size_t task) {
    const Plan *plan = job;
    const Part *part = &plan->parts[task % plan->count];
    size_t place = task / plan->count;
    size_t panel_run = place % part->panel_runs, row_run = place / part->panel_runs;
    size_t first = first_panel_of(part, panel_run), end = first_panel_of(part, panel_run + 1);
    if (row_run >= part->row_runs) {
        return;
    }
    if (part->has_few_rows) {
        stream_panels(part, first, end);
    } else {
        sweep_panels(plan->call, part, first, end, row_run);
    }
}

static Part plan_part(Call *call, const Product *product) {
    Part part = {
        .product = product, .matrix = product->matrix, .row_runs = divide_up(product->rows, TASK_ROWS)};
    Matrix *matrix = &part.matrix;
    const MatmulKernel *for_many = micro_kernels->matmul_of_many_rows[matrix->header.format];
    part.has_few_rows = product->rows <= FEW_TILES * matrix->kernel->tile_rows;
    if (for_many && matrix->kernel != &unrounded_matmul && !part.has_few_rows && product->rows >= MANY_ROWS) {
        matrix->kernel = for_many;
    }
    part.tiles = divide_up(product->rows, matrix->kernel->tile_rows);
    part.tile_bytes = matrix->kernel->tile_rows * row_bytes(matrix);
    part.activations = allocate(call, part.tiles, part.tile_bytes);
    size_t tasks_by_memory =
        round_up(divide_up(matrix->panels * matrix->panel_bytes, TASK_BYTES), call->threads);
    part.panel_runs =
        min_size(panel_groups(matrix), part.has_few_rows ? tasks_by_memory : 32 * call->threads);
    return part;
}

void multiply_all(Call *call, const Product *products, size_t count) {
    Plan plan = {call, allocate(call, count, sizeof(Part)), count};
    if (!plan.parts) {
        return;
    }
    size_t tiles = 0, tasks = 0, tile_numbers = 0;
    for (size_t i = 0; i < count; i++) {
        Part part = plan.parts[i] = plan_part(call, &products[i]);
        tiles = max_size(tiles, part.tiles);
        tasks = max_size(tasks, part.panel_runs * part.row_runs);
        tile_numbers = max_size(tile_numbers, rows_of(&part, 0) * part.matrix.header.inputs);
    }
    for_each_row(call, tiles * count, tile_numbers, prepare_tile, &plan);
    parallel_for(call, tasks * count, multiply_task, &plan);
    for (size_t i = 0; i < count; i++) {
        release(plan.parts[i].activations);
    }
    release(plan.parts);
}
