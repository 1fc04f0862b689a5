// Rows times a packed matrix. Each output is summed in the order of its inputs, so a row's result
// has the same bits whatever the other rows and the number of threads.
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

enum {
    VECTORS = PANEL / LANES,
    FLOAT_TILE = 6,  // Rows whose sums fit in the registers.
    INT8_TILE = 4,
    BLOCK_BYTES = 192 << 10,  // Of inputs, which stay in the L2 cache while the panels pass.
    MIN_BLOCK_ROWS = 48,
    READ_AHEAD_BYTES = 2048,
};

typedef struct {
    const Matrix *matrix;
    const float *in;
    float *out;
    float *row_scales;
    int16_t *rounded;
    int rows, add, tasks;
} Product;

// Memory that a tile asks for while it computes, `stride` bytes further at each of its steps.
typedef struct {
    const char *at;
    size_t stride;
} Prefetch;

INLINE int padded(int inputs) { return divide_up(inputs, LANES) * LANES; }

size_t multiply_scratch_bytes(int rows, int inputs) {
    return rows * (sizeof(float) + padded(inputs) * sizeof(int16_t));
}

// Inputs take 16 bits: without VNNI that is as fast as 8, and a row's outliers do no harm.
// The scale also bounds the sum of magnitudes, so that no int32 sum can overflow.
static void round_row(const void *job, int row) {
    const Product *product = job;
    int inputs = product->matrix->inputs;
    const float *in = product->in + (size_t)row * inputs;
    floats peaks = {0}, sums = {0};
    for (int i = 0; i < inputs; i += LANES) {
        floats size = (floats)((ints)load_some(in + i, inputs - i) & INT32_MAX);
        peaks = larger(peaks, size);
        sums += size;
    }
    float scale = sum_lanes(sums) / 16e6f + 1e-30f;
    for (int lane = 0; lane < LANES; lane++)
        if (peaks[lane] / INT16_MAX > scale) scale = peaks[lane] / INT16_MAX;
    product->row_scales[row] = scale;
    int16_t *rounded = product->rounded + (size_t)row * padded(inputs);
    for (int i = 0; i < inputs; i += LANES) {
        ints whole = nearest(load_some(in + i, inputs - i) * (1 / scale));
        shorts narrow = __builtin_convertvector(whole, shorts);
        memcpy(rounded + i, &narrow, sizeof narrow);
    }
}

INLINE void float_tile(const Product *product, const char *weights, int first, Prefetch ahead,
                       floats *result, const int rows, const int format) {
    size_t inputs = product->matrix->inputs;
    const float *in = product->in + first * inputs;
    floats sums[FLOAT_TILE][VECTORS] = {0}, column[VECTORS];
    for (const float *end = in + inputs; in < end; in++, ahead.at += ahead.stride) {
        __builtin_prefetch(ahead.at);
        UNROLLED for (int v = 0; v < VECTORS / 2; v++) {
            floats low = load(weights + v * sizeof(floats));
            if (format == FLOAT32) {
                column[v] = low;
                column[v + VECTORS / 2] = load(weights + (v + VECTORS / 2) * sizeof(floats));
            } else {  // A word holds the upper halves of outputs i and i + 8.
                column[v] = (floats)((words)low << 16);
                column[v + VECTORS / 2] = (floats)((words)low & 0xffff0000);
            }
        }
        weights += PANEL * (format == FLOAT32 ? 4 : 2);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] = multiply_add(splat(in[r * inputs]), column[v], sums[r][v]);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) result[r * VECTORS + v] = sums[r][v];
}

INLINE void int8_tile(const Product *product, const char *weights, int first, Prefetch ahead,
                      floats *result, const int rows) {
    size_t stride = padded(product->matrix->inputs);
    const int16_t *in = product->rounded + first * stride, *end = in + product->matrix->inputs;
    ints sums[INT8_TILE][VECTORS] = {0};
    for (; in < end; in += 2, weights += 2 * PANEL, ahead.at += ahead.stride) {
        __builtin_prefetch(ahead.at);
        Pairs column[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) column[v] = load_pairs(weights + 2 * LANES * v);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] += dot_pairs(column[v], in + r * stride);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            result[r * VECTORS + v] =
                __builtin_convertvector(sums[r][v], floats) * product->row_scales[first + r];
}

// Each count of rows gets its own loop, with its sums in registers.
__attribute__((noinline)) static void tile(const Product *product, const char *weights, int first,
                                           Prefetch ahead, floats *result, int rows) {
    int format = product->matrix->format;
    UNROLLED for (int count = 1; count <= FLOAT_TILE; count++) {
        if (rows != count) continue;
        if (format == FLOAT32) float_tile(product, weights, first, ahead, result, count, FLOAT32);
        if (format == BFLOAT16) float_tile(product, weights, first, ahead, result, count, BFLOAT16);
        if (format == INT8 && count <= INT8_TILE)
            int8_tile(product, weights, first, ahead, result, count);
    }
}

static void write_tile(const Product *product, int panel, int first, const floats *result,
                       int rows) {
    const Matrix *matrix = product->matrix;
    for (int v = 0; v < VECTORS; v++) {
        int output = panel * PANEL + v * LANES, left = matrix->outputs - output;
        if (left <= 0) break;
        floats scale = matrix->scales ? load_some(matrix->scales + output, left) : splat(1);
        floats bias = matrix->bias ? load_some(matrix->bias + output, left) : splat(0);
        for (int r = 0; r < rows; r++) {
            float *out = product->out + (size_t)(first + r) * matrix->outputs + output;
            floats value = multiply_add(result[r * VECTORS + v], scale, bias);
            store_some(out, product->add ? value + load_some(out, left) : value, left);
        }
    }
}

static void multiply_panels(const void *job, int task) {
    const Product *product = job;
    const Matrix *matrix = product->matrix;
    int is_int8 = matrix->format == INT8, panels = divide_up(matrix->outputs, PANEL);
    size_t step_bytes = PANEL * (matrix->format == FLOAT32 ? 4 : 2);
    size_t panel_bytes = step_bytes * (is_int8 ? divide_up(matrix->inputs, 2) : matrix->inputs);
    int block_rows = max(MIN_BLOCK_ROWS, BLOCK_BYTES / (matrix->inputs * (is_int8 ? 2 : 4)));
    int blocks = divide_up(product->rows, block_rows);
    int first_panel = (int64_t)panels * task / product->tasks;
    int end_panel = (int64_t)panels * (task + 1) / product->tasks;
    for (int block = 0, start = 0; block < blocks; block++) {
        int rows = (product->rows - start) / (blocks - block);
        int tiles = divide_up(rows, is_int8 ? INT8_TILE : FLOAT_TILE);
        size_t stride = divide_up(step_bytes, tiles);
        for (int panel = first_panel; panel < end_panel; panel++) {
            const char *weights = matrix->panels + panel * panel_bytes;
            // Between them, the tiles of a panel fetch the next one.
            Prefetch ahead = {weights + (tiles == 1 ? READ_AHEAD_BYTES : panel_bytes), stride};
            for (int t = 0, first = start; t < tiles; t++, ahead.at += panel_bytes / tiles) {
                int count = (start + rows - first) / (tiles - t);
                floats result[FLOAT_TILE * VECTORS];
                tile(product, weights, first, ahead, result, count);
                write_tile(product, panel, first, result, count);
                first += count;
            }
        }
        start += rows;
    }
}

void multiply(const Pool *pool, const Matrix *matrix, const float *in, int rows, float *out,
              int add, void *scratch) {
    Product product = {matrix, in, out, .rows = rows, .add = add, .tasks = pool->threads};
    if (matrix->format == INT8) {
        product.row_scales = scratch;
        product.rounded = (int16_t *)(product.row_scales + rows);
        parallel_for(pool, rows, ROW_GRAIN, round_row, &product);
    }
    parallel_for(pool, product.tasks, 1, multiply_panels, &product);
}

// Returns 0, or 1 if memory ran out.
EXPORT int project(const Pool *pool, const Matrix *matrix, const float *in, int rows, float *out) {
    int rounded_rows = matrix->format == INT8 ? rows : 0;
    void *scratch = allocate(multiply_scratch_bytes(rounded_rows, matrix->inputs));
    if (!scratch) return 1;
    multiply(pool, matrix, in, rows, out, 0, scratch);
    free(scratch);
    return 0;
}
