/* The interface between einstream and a back end in a shared library.
 *
 * A plugin is a file named einstream_NAME.so, .dylib or .dll (with or without "lib" in front) that
 * exports einstream_plugin(). It is never unloaded, and gets one call at a time, from any thread.
 *
 * Every struct begins with its size, and later versions only add fields at the end: touch no field
 * that lies beyond `size`. Every function returns NULL, or a message that stays valid until the
 * next call. After a message einstream does the work itself, and does not call again.
 *
 * Arrays are in the host's memory, row-major, without gaps, and aligned to their elements. No
 * extent is zero.
 */
#ifndef EINSTREAM_PLUGIN_H
#define EINSTREAM_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#define ES_ABI_VERSION 1

/* The types of factors. A result has the same, except where one is named. */
enum {
    ES_F32 = 1,
    ES_F64 = 2,
    ES_C64 = 4,   /* Pairs of floats. */
    ES_C128 = 8,  /* Pairs of doubles. */
    ES_BF16 = 16, /* Summed in float, which the result is. */
    ES_I8 = 32    /* Summed exactly in int32_t, which the result is. No sum overflows. */
};

enum { ES_CPU, ES_GPU, ES_NPU, ES_TPU, ES_FPGA };

/* c[batch][row][column] = the sum over depth of a[batch][row][depth] * b[batch][column][depth] */
typedef struct es_product {
    size_t size;
    size_t threads; /* The most of the host's threads to use. */
    size_t dtype;
    size_t batch, rows, columns, depth;
    const void *a, *b;
    void *c;
    /* A factor that has the stamp which it had in the call before has the same bytes too, so a copy
     * on the device may be used again. No stamp is 0. Older hosts have no stamps: see `size`. */
    size_t a_stamp, b_stamp;
} es_product;

/* Exact sums of products of bytes. The images are padded already; the filters are not flipped.
 * Each pair is for height and width. */
typedef struct es_convolution {
    size_t size;
    size_t threads;
    size_t images, groups;
    size_t channels, filters; /* Of one group. */
    size_t input[2], taps[2], stride[2], dilation[2], output[2];
    const int8_t *pixels;  /* [images][groups][channels][input[0]][input[1]] */
    const int8_t *weights; /* [groups][filters][channels][taps[0]][taps[1]] */
    int32_t *sums;         /* [images][groups][filters][output[0]][output[1]] */
} es_convolution;

/* A row's scale is its largest absolute value over 127. A code is value / scale, rounded to the
 * nearest even and kept within 127; or 0 if the scale is 0. A value is code * scale. */
typedef struct es_quantization {
    size_t size;
    size_t rows, columns;
    float *values; /* Only read by quantize. */
    int8_t *codes; /* These two are only read by dequantize. */
    float *scales;
} es_quantization;

/* open() gets the first three fields filled in, and fills in those that the device has. */
typedef struct es_device {
    size_t size;
    /* einstream's cache on disk, for compiled kernels. recall gives NULL, or text that stays valid
     * until this thread calls it again. */
    const char *(*recall)(const char *key);
    void (*remember)(const char *key, const char *text);

    size_t kind;
    const char *description; /* The hardware, and the versions that its speed depends on. */
    size_t dtypes;           /* The types that multiply takes, or-ed together. */
    size_t max_elements;     /* Of any one array. */
    double min_flops;        /* A smaller product stays on the processor. */
    double flops_per_second; /* Nominal, in double precision, for the planner. */
    const char *(*multiply)(const es_product *);
    const char *(*convolve)(const es_convolution *);
    const char *(*quantize)(const es_quantization *);
    const char *(*dequantize)(const es_quantization *);
} es_device;

typedef struct es_plugin {
    size_t size;
    size_t abi_version;
    const char *name; /* Lower-case letters, digits and underscores. */
    /* Called once, before any work. A message says why there is no device, and what to install. */
    const char *(*open)(es_device *);
} es_plugin;

#ifdef __cplusplus
extern "C"
#endif
#ifdef _WIN32
__declspec(dllexport)
#endif
const es_plugin *einstream_plugin(void);

#endif
