// The work around cuBLASLt. Every argument is 64 bits wide.
typedef unsigned long long size;

#define EACH(at, count) \
    for (size at = blockIdx.x * (size)blockDim.x + threadIdx.x; at < (count); at += (size)gridDim.x * blockDim.x)

// One row of `patches` for each of `count` output pixels from `first` on, counted through all images.
// A row holds the pixels under the filter, as [channel][tap down][tap across], then zeros up to `pitch`.
extern "C" __global__ void gather_patches(
    const signed char *pixels, size image_pitch, size channels, size height, size width,
    size taps_down, size taps_across, size stride_down, size stride_across, size dilation_down,
    size dilation_across, size output_height, size output_width, size first, size count,
    signed char *patches, size pitch) {
    size area = output_height * output_width;
    EACH(at, count * pitch) {
        size pixel = first + at / pitch;
        size term = at % pitch;
        size channel = term / (taps_down * taps_across);
        size y = pixel % area / output_width * stride_down + term / taps_across % taps_down * dilation_down;
        size x = pixel % output_width * stride_across + term % taps_across * dilation_across;
        patches[at] = channel < channels ? pixels[pixel / area * image_pitch + (channel * height + y) * width + x] : 0;
    }
}

// Moves products[filter][pixel], for those same pixels, to sums[image][filter][pixel of the image].
extern "C" __global__ void scatter_sums(
    const int *products, size pitch, size filters, size area, size first, size count, int *sums,
    size image_pitch) {
    EACH(at, filters * count) {
        size filter = at / count;
        size pixel = first + at % count;
        sums[pixel / area * image_pitch + filter * area + pixel % area] = products[filter * pitch + at % count];
    }
}

// A block for each row.
extern "C" __global__ void quantize(const float *values, signed char *codes, float *scales, size rows, size columns) {
    __shared__ unsigned largest;
    for (size row = blockIdx.x; row < rows; row += gridDim.x) {
        if (threadIdx.x == 0) largest = 0;
        __syncthreads();
        float seen = 0;
        for (size at = threadIdx.x; at < columns; at += blockDim.x) seen = fmaxf(seen, fabsf(values[row * columns + at]));
        // Floats that are not negative order as their bits do.
        atomicMax(&largest, __float_as_uint(seen));
        __syncthreads();
        float scale = __uint_as_float(largest) / 127.0f, divisor = scale > 0 ? scale : 1.0f;
        if (threadIdx.x == 0) scales[row] = scale;
        for (size at = row * columns + threadIdx.x; at < (row + 1) * columns; at += blockDim.x)
            codes[at] = __float2int_rn(fminf(fmaxf(values[at] / divisor, -127.0f), 127.0f));
        __syncthreads();
    }
}

extern "C" __global__ void dequantize(float *values, const signed char *codes, const float *scales, size rows, size columns) {
    EACH(at, rows * columns) values[at] = codes[at] * scales[at / columns];
}
