// The work around cuBLASLt and cuDNN. Every argument is 64 bits wide.
typedef unsigned long long size;

#define EACH(at, count) \
    for (size at = blockIdx.x * (size)blockDim.x + threadIdx.x; at < (count); at += (size)gridDim.x * blockDim.x)

// Some planes of some images, with the channel last: to[image][y][x][channel]. Pixels are spread
// `down` and `across` apart. What `from` lacks is zero.
extern "C" __global__ void interleave(
    const signed char *from, size image_pitch, size images, size channels, size height, size width,
    size down, size across, signed char *to, size to_images, size to_channels) {
    size to_height = (height - 1) * down + 1, to_width = (width - 1) * across + 1;
    EACH(at, to_images * to_height * to_width * to_channels) {
        size channel = at % to_channels, x = at / to_channels % to_width;
        size y = at / to_channels / to_width % to_height, image = at / to_channels / to_width / to_height;
        bool is_there = image < images && channel < channels && y % down == 0 && x % across == 0;
        to[at] = is_there ? from[image * image_pitch + (channel * height + y / down) * width + x / across] : 0;
    }
}

// Adds parts[image][pixel][filter], which are whole numbers, to sums[image][filter][pixel].
extern "C" __global__ void add_parts(
    const float *parts, size part_filters, size images, size filters, size pixels, int *sums,
    size image_pitch) {
    EACH(at, images * filters * pixels) {
        size pixel = at % pixels, filter = at / pixels % filters, image = at / pixels / filters;
        sums[image * image_pitch + filter * pixels + pixel] +=
            (int)parts[(image * pixels + pixel) * part_filters + filter];
    }
}

// A block for each row.
extern "C" __global__ void quantize(const float *values, signed char *codes, float *scales, size rows, size columns) {
    __shared__ unsigned largest;
    for (size row = blockIdx.x; row < rows; row += gridDim.x) {
        if (threadIdx.x == 0) largest = 0;
        __syncthreads();
        float own = 0;
        for (size at = threadIdx.x; at < columns; at += blockDim.x) own = fmaxf(own, fabsf(values[row * columns + at]));
        // Floats that are not negative order as their bits do.
        atomicMax(&largest, __float_as_uint(own));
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
