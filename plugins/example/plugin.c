/* The least that a plugin can be: products of doubles. Build it with `plugins/build example`. */
#include "einstream_plugin.h"

static const char *multiply(const es_product *job) {
    double *c = job->c;
    for (size_t row = 0; row < job->batch * job->rows; row++) {
        const double *a = (const double *)job->a + row * job->depth;
        const double *b = (const double *)job->b + row / job->rows * job->columns * job->depth;
        for (size_t column = 0; column < job->columns; column++, b += job->depth) {
            double sum = 0;
            for (size_t k = 0; k < job->depth; k++) sum += a[k] * b[k];
            *c++ = sum;
        }
    }
    return NULL;
}

static const char *open_device(es_device *device) {
    device->kind = ES_CPU;
    device->description = "three loops in C";
    device->dtypes = ES_F64;
    device->multiply = multiply;
    return NULL;
}

const es_plugin *einstream_plugin(void) {
    static const es_plugin plugin = {sizeof plugin, ES_ABI_VERSION, "example", open_device};
    return &plugin;
}
