// Kernels that stand in for an application's. After a change, run scripts/build_ptx.py.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 TILE = 32;

static __device__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

extern "C" __global__ void spin(u64 nanoseconds) {
    for (u64 start = now_ns(); now_ns() - start < nanoseconds;) __nanosleep(1000);
}

// The same bytes as `pattern` in lib.rs.
extern "C" __global__ void fill(unsigned char *to, u64 length, u64 seed) {
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < length; at += gridDim.x * blockDim.x) {
        u64 mixed = (seed * 0xd1342543de82ef95 + at + 1) * 0x9e3779b97f4a7c15;
        to[at] = ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93) >> 56;
    }
}

extern "C" __global__ void copy(const unsigned char *from, unsigned char *to, u64 length) {
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < length; at += gridDim.x * blockDim.x) {
        to[at] = from[at];
    }
}

// Multiplies the first two n x n matrices into the third, and again until `nanoseconds` have
// passed. A block is TILE x TILE threads, and works on one tile of the product at a time.
extern "C" __global__ void __launch_bounds__(TILE *TILE) gemm(float *matrices, u64 n, u64 nanoseconds) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    const float *a = matrices, *b = a + n * n;
    const u32 x = threadIdx.x % TILE, y = threadIdx.x / TILE;
    const u64 side = (n + TILE - 1) / TILE, start = now_ns();
    for (u64 tile = blockIdx.x; tile < side * side || __syncthreads_or(now_ns() - start < nanoseconds);
         tile += gridDim.x) {
        const u64 row = tile / side % side * TILE + y, column = tile % side * TILE + x;
        float sum = 0;
        for (u64 k = 0; k < n; k += TILE) {
            left[y][x] = row < n && k + x < n ? a[row * n + k + x] : 0;
            right[y][x] = k + y < n && column < n ? b[(k + y) * n + column] : 0;
            __syncthreads();
            for (u32 i = 0; i < TILE; i++) sum += left[y][i] * right[i][x];
            __syncthreads();
        }
        if (row < n && column < n) matrices[2 * n * n + row * n + column] = sum;
    }
}
