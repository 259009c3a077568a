/* Products in f32, bf16 and int8, and convolutions in int8, on oneDNN 3. */
#include <dnnl.h>
#include <dnnl_debug.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "einstream_plugin.h"

static dnnl_engine_t engine;
static dnnl_stream_t stream;

/* Whether the processor's products of bytes saturate at 16 bits: x86 without VNNI. */
static bool saturates;

/* Some of oneDNN's kernels pass their integer sums through a float, which is exact up to here. */
enum { EXACT_SUM = 1 << 24, EXACT_DEPTH = EXACT_SUM / (128 * 128) };

/* Does a step unless an earlier one has failed. */
#define TRY(call) (status = status == dnnl_success ? (call) : status)

/* The source, the weights and the destination of a primitive, as they lie in the host's memory. */
static const int ARGUMENTS[3] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST};
typedef struct {
    dnnl_memory_desc_t layouts[3];
    void *data[3];
    dnnl_primitive_desc_t description;
} operation;

static const char *finish(operation *own, dnnl_status_t status) {
    static char message[80];
    for (int i = 0; i < 3; i++) dnnl_memory_desc_destroy(own->layouts[i]);
    dnnl_primitive_desc_destroy(own->description);
    snprintf(message, sizeof message, "oneDNN says %s", dnnl_status2str(status));
    return status == dnnl_success ? NULL : message;
}

static dnnl_status_t execute(dnnl_primitive_desc_t description, int count, dnnl_exec_arg_t *arguments) {
    dnnl_primitive_t primitive = NULL;
    dnnl_status_t status = dnnl_primitive_create(&primitive, description);
    TRY(dnnl_primitive_execute(primitive, stream, count, arguments));
    TRY(dnnl_stream_wait(stream));
    dnnl_primitive_destroy(primitive);
    return status;
}

static dnnl_status_t reorder(dnnl_memory_t from, dnnl_memory_t to) {
    const_dnnl_memory_desc_t source, destination;
    dnnl_primitive_desc_t description = NULL;
    dnnl_status_t status = dnnl_memory_get_memory_desc(from, &source);
    TRY(dnnl_memory_get_memory_desc(to, &destination));
    TRY(dnnl_reorder_primitive_desc_create(&description, source, engine, destination, engine, NULL));
    TRY(execute(description, 2, (dnnl_exec_arg_t[]){{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}));
    dnnl_primitive_desc_destroy(description);
    return status;
}

/* Runs the operation, by way of the layouts that its primitive prefers. */
static dnnl_status_t run(const operation *own) {
    static const dnnl_query_t QUERIES[3] = {dnnl_query_src_md, dnnl_query_weights_md, dnnl_query_dst_md};
    dnnl_memory_t plain[3] = {0}, preferred[3] = {0};
    dnnl_exec_arg_t arguments[3];
    dnnl_status_t status = dnnl_success;
    for (int i = 0; i < 3; i++) {
        const_dnnl_memory_desc_t wanted = dnnl_primitive_desc_query_md(own->description, QUERIES[i], 0);
        TRY(dnnl_memory_create(&plain[i], own->layouts[i], engine, own->data[i]));
        if (!dnnl_memory_desc_equal(wanted, own->layouts[i])) {
            TRY(dnnl_memory_create(&preferred[i], wanted, engine, DNNL_MEMORY_ALLOCATE));
            if (i < 2) TRY(reorder(plain[i], preferred[i]));
        }
        arguments[i] = (dnnl_exec_arg_t){ARGUMENTS[i], preferred[i] ? preferred[i] : plain[i]};
    }
    TRY(execute(own->description, 3, arguments));
    if (preferred[2]) TRY(reorder(preferred[2], plain[2]));
    for (int i = 0; i < 3; i++) dnnl_memory_destroy(plain[i]), dnnl_memory_destroy(preferred[i]);
    return status;
}

/* The same on bytes. Where they would saturate, a source byte is its low 7 bits less 128 times its
 * sign bit, and each part is multiplied as an unsigned number that is too small to. */
static dnnl_status_t run_exactly(operation own) {
    if (!saturates) return run(&own);
    size_t len = dnnl_memory_desc_get_size(own.layouts[0]);
    size_t count = dnnl_memory_desc_get_size(own.layouts[2]) / sizeof(int32_t);
    const uint8_t *source = own.data[0];
    uint32_t *sums = own.data[2], *signs = malloc(count * sizeof *signs);
    uint8_t *part = own.data[0] = malloc(len);
    dnnl_status_t status = part && signs ? dnnl_success : dnnl_out_of_memory;
    for (int pass = 0; pass < 2 && status == dnnl_success; pass++) {
        for (size_t i = 0; i < len; i++) part[i] = pass ? source[i] >> 7 : source[i] & 127;
        own.data[2] = pass ? signs : sums;
        status = run(&own);
    }
    for (size_t i = 0; i < count && status == dnnl_success; i++) sums[i] -= 128 * signs[i];
    free(part), free(signs);
    return status;
}

static void use_threads(size_t threads) {
#ifdef _OPENMP
    omp_set_num_threads(threads);
#endif
    (void)threads;
}

/* Describes the operation's arrays twice: as they lie, and into `any` with no layout. */
static dnnl_status_t describe(operation *own, dnnl_memory_desc_t any[3], const int ranks[3],
                              dnnl_dims_t shapes[3], const dnnl_format_tag_t tags[3], size_t dtype) {
    dnnl_data_type_t factor = dtype == ES_I8 ? dnnl_s8 : dtype == ES_BF16 ? dnnl_bf16 : dnnl_f32;
    dnnl_data_type_t types[3] = {dtype == ES_I8 && saturates ? dnnl_u8 : factor, factor,
                                 dtype == ES_I8 ? dnnl_s32 : dnnl_f32};
    dnnl_status_t status = dnnl_success;
    for (int i = 0; i < 3; i++) {
        TRY(dnnl_memory_desc_create_with_tag(&own->layouts[i], ranks[i], shapes[i], types[i], tags[i]));
        TRY(dnnl_memory_desc_create_with_tag(&any[i], ranks[i], shapes[i], types[i], dnnl_format_tag_any));
    }
    return status;
}

static const char *multiply_at_once(const es_product *job) {
    dnnl_dim_t batch = job->batch, m = job->rows, n = job->columns, k = job->depth;
    dnnl_dims_t shapes[3] = {{batch, m, k}, {batch, k, n}, {batch, m, n}};
    operation own = {.data = {(void *)job->a, (void *)job->b, job->c}};
    dnnl_memory_desc_t any[3] = {0};
    use_threads(job->threads);
    dnnl_status_t status = describe(&own, any, (int[]){3, 3, 3}, shapes,
                                    (dnnl_format_tag_t[]){dnnl_abc, dnnl_acb, dnnl_abc}, job->dtype);
    TRY(dnnl_matmul_primitive_desc_create(&own.description, engine, own.layouts[0], own.layouts[1],
                                          NULL, own.layouts[2], NULL));
    TRY(job->dtype == ES_I8 ? run_exactly(own) : run(&own));
    for (int i = 0; i < 3; i++) dnnl_memory_desc_destroy(any[i]);
    return finish(&own, status);
}

/* Multiplies bytes in pieces of the depth that cannot round, and adds those up itself. */
static const char *multiply(const es_product *job) {
    if (job->dtype != ES_I8 || job->depth <= EXACT_DEPTH) return multiply_at_once(job);
    size_t rows = job->batch * job->rows, columns = job->batch * job->columns, count = rows * job->columns;
    int8_t *a = malloc(rows * EXACT_DEPTH), *b = malloc(columns * EXACT_DEPTH);
    int32_t *sums = job->c, *part = malloc(count * sizeof *part);
    es_product piece = {sizeof piece, job->threads, ES_I8, job->batch, job->rows, job->columns, 0, a, b, part};
    const char *problem = a && b && part ? NULL : "out of memory";
    memset(sums, 0, count * sizeof *sums);
    for (size_t start = 0; start < job->depth && !problem; start += EXACT_DEPTH) {
        size_t len = piece.depth = job->depth - start < EXACT_DEPTH ? job->depth - start : EXACT_DEPTH;
        for (size_t i = 0; i < rows; i++) memcpy(a + i * len, (const int8_t *)job->a + i * job->depth + start, len);
        for (size_t i = 0; i < columns; i++) memcpy(b + i * len, (const int8_t *)job->b + i * job->depth + start, len);
        problem = multiply_at_once(&piece);
        for (size_t i = 0; i < count && !problem; i++) sums[i] += part[i];
    }
    free(a), free(b), free(part);
    return problem;
}

static const char *convolve(const es_convolution *job) {
    dnnl_dims_t shapes[3] = {
        {job->images, job->groups * job->channels, job->input[0], job->input[1]},
        {job->groups, job->filters, job->channels, job->taps[0], job->taps[1]},
        {job->images, job->groups * job->filters, job->output[0], job->output[1]},
    };
    dnnl_dims_t strides = {job->stride[0], job->stride[1]}, no_padding = {0};
    dnnl_dims_t gaps = {job->dilation[0] - 1, job->dilation[1] - 1};
    operation own = {.data = {(void *)job->pixels, (void *)job->weights, job->sums}};
    dnnl_memory_desc_t any[3] = {0};
    use_threads(job->threads);
    dnnl_status_t status = describe(&own, any, (int[]){4, 5, 4}, shapes,
                                    (dnnl_format_tag_t[]){dnnl_nchw, dnnl_goihw, dnnl_nchw}, ES_I8);
    TRY(dnnl_convolution_forward_primitive_desc_create(
        &own.description, engine, dnnl_forward_inference, dnnl_convolution_direct, any[0], any[1], NULL,
        any[2], strides, gaps, no_padding, no_padding, NULL));
    TRY(run_exactly(own));
    for (int i = 0; i < 3; i++) dnnl_memory_desc_destroy(any[i]);
    const char *problem = finish(&own, status);
    size_t count = job->images * job->groups * job->filters * job->output[0] * job->output[1];
    for (size_t i = 0; i < count && !problem; i++)
        if (job->sums[i] >= EXACT_SUM || job->sums[i] <= -EXACT_SUM) problem = "oneDNN may round sums over 2^24";
    return problem;
}

static const char *open_device(es_device *device) {
    static char description[80];
    if (dnnl_engine_create(&engine, dnnl_cpu, 0) != dnnl_success ||
        dnnl_stream_create(&stream, engine, dnnl_stream_default_flags) != dnnl_success)
        return "this build of oneDNN does not run on the processor";
#if defined(__x86_64__) || defined(_M_X64)
    dnnl_cpu_isa_t isa = dnnl_get_effective_cpu_isa();
    saturates = (isa & dnnl_cpu_isa_avx2_vnni) != dnnl_cpu_isa_avx2_vnni &&
                (isa & dnnl_cpu_isa_avx512_core_vnni) != dnnl_cpu_isa_avx512_core_vnni;
#endif
    /* oneDNN has bf16 on newer processors only, and says so when it is tried. */
    uint16_t zeros[4] = {0};
    float sums[4];
    bool has_bf16 = !multiply(&(es_product){sizeof(es_product), 1, ES_BF16, 1, 2, 2, 2, zeros, zeros, sums});
    snprintf(description, sizeof description, "oneDNN %d.%d", dnnl_version()->major, dnnl_version()->minor);
    device->kind = ES_CPU;
    device->description = description;
    device->dtypes = ES_F32 | ES_I8 | (has_bf16 ? ES_BF16 : 0);
    device->min_flops = 1e5;
    device->multiply = multiply;
    device->convolve = convolve;
    return NULL;
}

const es_plugin *einstream_plugin(void) {
    static const es_plugin plugin = {sizeof plugin, ES_ABI_VERSION, "onednn", open_device};
    return &plugin;
}
