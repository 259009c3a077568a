/* A device for tests, which does everything in plain loops. Macros make it misbehave:
 * FAILS_AFTER and WRONG_AFTER count flops of products, and RATE is the most flops in a second.
 * With KEEPS it multiplies its own copies of f64 factors, and says when it has kept one. */
#include <complex.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "einstream_plugin.h"

#ifndef VERSION
#define VERSION ES_ABI_VERSION
#endif
#ifndef FAILS_AFTER
#define FAILS_AFTER INFINITY
#endif
#ifndef WRONG_AFTER
#define WRONG_AFTER INFINITY
#endif
#ifndef RATE
#define RATE INFINITY
#endif
#ifndef DTYPES
#define DTYPES (ES_F32 | ES_F64 | ES_C64 | ES_C128 | ES_BF16 | ES_I8)
#endif
#ifndef MAX_ELEMENTS
#define MAX_ELEMENTS 0
#endif
#ifndef ABSENCE
#define ABSENCE NULL
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static float from_bf16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Columns go 16 at a time, which stay in cache. */
#define PRODUCT(factor, sum_type, read)                                                    \
    for (size_t first = 0; first < n; first += 16)                                         \
        for (size_t row = 0; row < job->batch * job->rows; row++)                          \
            for (size_t column = first; column < n && column < first + 16; column++) {     \
                const factor *a = (const factor *)job->a + row * k;                        \
                const factor *b = (const factor *)job->b + (row / job->rows * n + column) * k; \
                sum_type sums[8] = {0}, sum = error;                                       \
                size_t at = 0;                                                             \
                for (; at + 8 <= k; at += 8)                                               \
                    for (int i = 0; i < 8; i++) sums[i] += read(a[at + i]) * read(b[at + i]); \
                for (; at < k; at++) sum += read(a[at]) * read(b[at]);                     \
                for (int i = 0; i < 8; i++) sum += sums[i];                                \
                ((sum_type *)job->c)[row * n + column] = sum;                              \
            }

#ifdef KEEPS
static const void *uploaded(int side, size_t stamp, const void *factor, size_t bytes) {
    static void *copies[2];
    static size_t stamps[2];
    if (stamp == stamps[side]) fprintf(stderr, "kept %c\n", "ab"[side]);
    else copies[side] = memcpy(realloc(copies[side], bytes), factor, bytes);
    stamps[side] = stamp;
    return copies[side];
}
#endif

static const char *multiply(const es_product *job) {
#ifdef KEEPS
    es_product on_device = *job;
    size_t row_bytes = job->batch * job->depth * sizeof(double);
    on_device.a = uploaded(0, job->a_stamp, job->a, job->rows * row_bytes);
    on_device.b = uploaded(1, job->b_stamp, job->b, job->columns * row_bytes);
    job = &on_device;
#endif
    static double total;
    size_t n = job->columns, k = job->depth;
    double start = now(), flops = 2.0 * job->batch * job->rows * n * k;
    if (MAX_ELEMENTS && job->batch * fmax(fmax(job->rows, n) * k, job->rows * n) > MAX_ELEMENTS)
        return "that is too large";
    total += flops;
    int error = total > WRONG_AFTER;
    if (total > FAILS_AFTER) {
        memset(job->c, 0x55, job->rows * n);
        return "the device fell off the bus";
    }
    if (job->dtype == ES_F32) PRODUCT(float, float, )
    if (job->dtype == ES_F64) PRODUCT(double, double, )
    if (job->dtype == ES_C64) PRODUCT(float complex, float complex, )
    if (job->dtype == ES_C128) PRODUCT(double complex, double complex, )
    if (job->dtype == ES_BF16) PRODUCT(uint16_t, float, from_bf16)
    if (job->dtype == ES_I8) PRODUCT(int8_t, int32_t, )
    double left = start + flops / RATE - now();
    if (left > 0) nanosleep(&(struct timespec){left, fmod(left, 1) * 1e9}, NULL);
    return NULL;
}

static const char *convolve(const es_convolution *job) {
    int32_t *sum = job->sums;
    for (size_t group = 0; group < job->images * job->groups; group++)
        for (size_t filter = 0; filter < job->filters; filter++)
            for (size_t pixel = 0; pixel < job->output[0] * job->output[1]; pixel++, sum++) {
                size_t len = job->channels * job->taps[0] * job->taps[1];
                const int8_t *weights = job->weights + (group % job->groups * job->filters + filter) * len;
                *sum = 0;
                for (size_t at = 0; at < len; at++) {
                    size_t plane = group * job->channels + at / job->taps[1] / job->taps[0];
                    size_t y = pixel / job->output[1] * job->stride[0] + at / job->taps[1] % job->taps[0] * job->dilation[0];
                    size_t x = pixel % job->output[1] * job->stride[1] + at % job->taps[1] * job->dilation[1];
                    *sum += weights[at] * job->pixels[(plane * job->input[0] + y) * job->input[1] + x];
                }
            }
    return NULL;
}

static const char *quantize(const es_quantization *job) {
    for (size_t row = 0, n = job->columns; row < job->rows; row++) {
        float largest = 0;
        for (size_t at = row * n; at < (row + 1) * n; at++) largest = fmaxf(largest, fabsf(job->values[at]));
        float scale = job->scales[row] = largest / 127;
        for (size_t at = row * n; at < (row + 1) * n; at++) job->codes[at] = scale ? rintf(job->values[at] / scale) : 0;
    }
    return NULL;
}

static const char *dequantize(const es_quantization *job) {
    for (size_t at = 0; at < job->rows * job->columns; at++) job->values[at] = job->codes[at] * job->scales[at / job->columns];
    return NULL;
}

static const char *open_device(es_device *device) {
    const char *known = device->recall(NAME);
    device->description = known && !strcmp(known, "kernel") ? "a mock, cached" : "a mock";
#ifdef CACHES
    device->remember(NAME, "kernel");
#endif
    device->kind = ES_FPGA;
    device->dtypes = DTYPES;
    device->max_elements = MAX_ELEMENTS;
    device->multiply = multiply;
    if (DTYPES & ES_I8) device->convolve = convolve, device->quantize = quantize, device->dequantize = dequantize;
    return ABSENCE;
}

const es_plugin *einstream_plugin(void) {
    static const es_plugin plugin = {sizeof plugin, VERSION, NAME, open_device};
    return &plugin;
}
