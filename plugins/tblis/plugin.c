/* Products of real and complex floats on TBLIS.
 *
 * Its packages come without headers, and its structs differ between versions. So its own functions
 * fill them in, and they are opaque here. */
#include <complex.h>

#include "einstream_plugin.h"

typedef struct {
    _Alignas(64) char bytes[256];
} tensor;

/* C is scaled by `scale` before the product is added, and a factor before it is multiplied. */
#define INITIALISER(letter, type) \
    void tblis_init_tensor_scaled_##letter(tensor *, type scale, int rank, ptrdiff_t *shape, \
                                           void *data, ptrdiff_t *strides)
INITIALISER(s, float);
INITIALISER(d, double);
INITIALISER(c, float complex);
INITIALISER(z, double complex);
void tblis_set_num_threads(unsigned);
void tblis_tensor_mult(const void *threads, const void *config, const tensor *a, const char *a_labels,
                       const tensor *b, const char *b_labels, tensor *c, const char *c_labels);

static const char *multiply(const es_product *job) {
    ptrdiff_t batch = job->batch, m = job->rows, n = job->columns, k = job->depth;
    ptrdiff_t shapes[3][3] = {{batch, m, k}, {batch, n, k}, {batch, m, n}};
    ptrdiff_t strides[3][3] = {{m * k, k, 1}, {n * k, k, 1}, {m * n, n, 1}};
    void *data[3] = {(void *)job->a, (void *)job->b, job->c};
    tensor all[3];
    for (int i = 0; i < 3; i++) {
        double scale = i < 2;
#define INITIALISE(letter) \
    tblis_init_tensor_scaled_##letter(&all[i], scale, 3, shapes[i], data[i], strides[i])
        if (job->dtype == ES_F32) INITIALISE(s);
        if (job->dtype == ES_F64) INITIALISE(d);
        if (job->dtype == ES_C64) INITIALISE(c);
        if (job->dtype == ES_C128) INITIALISE(z);
    }
    tblis_set_num_threads(job->threads);
    tblis_tensor_mult(NULL, NULL, &all[0], "bik", &all[1], "bjk", &all[2], "bij");
    return NULL;
}

static const char *open_device(es_device *device) {
    device->kind = ES_CPU;
    device->description = "TBLIS";
    device->dtypes = ES_F32 | ES_F64 | ES_C64 | ES_C128;
    device->min_flops = 1e5;
    device->multiply = multiply;
    return NULL;
}

const es_plugin *einstream_plugin(void) {
    static const es_plugin plugin = {sizeof plugin, ES_ABI_VERSION, "tblis", open_device};
    return &plugin;
}
