// Multiplies blocks by a matrix over GF(2^8). `launch.rs` prepares the one argument.
//
// A product is the sum of three lookups: for bits 0-2, 4-6, and 3 and 7 of a byte. The tables have
// at most 8 entries, so each fits two registers, and one `prmt` does four lookups. Nothing goes
// through shared memory, each byte is loaded once, and the matrix arrives with the launch.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int ROWS_MAX = 4;
constexpr int SOURCES_MAX = 32;
constexpr int THREADS = 256;

struct alignas(8) Factor {
    u32 low[2], high[2], rest, padding;
};

struct Arguments {
    u64 sources[SOURCES_MAX];
    u64 targets[ROWS_MAX];
    Factor factors[SOURCES_MAX][ROWS_MAX];
    // The range of each block to work on, in bytes.
    u64 start, end;
    // Always even.
    u32 source_count;
    u32 rows;
    // Whether the product is added to the targets, or replaces them.
    u32 accumulate;
    u32 padding;
};

// Byte i of the result is the byte of (high, low) that nibble i of `selector` numbers. The top bit
// of those four nibbles must be clear. `__byte_perm` would spend an instruction on clearing it.
__device__ __forceinline__ u32 permute(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// The bits of `a` where `mask` is set, and of `b` elsewhere.
__device__ __forceinline__ u32 blend(u32 a, u32 b, u32 mask) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
    return result;
}

// The table indices of four bytes, a nibble each.
struct Indices {
    u32 low, high, rest;
};

// Two words fill all the nibbles, so the bytes come out as a0 b0 a1 b1 and a2 b2 a3 b3. The sums
// stay in that order until `restore`.
__device__ __forceinline__ void split(u32 a, u32 b, Indices* out) {
    const u32 lows = blend(a, b << 4, 0x0f0f0f0f), highs = blend(a >> 4, b, 0x0f0f0f0f);
    const u32 rest = blend(lows >> 3, highs >> 2, 0x11111111) & 0x33333333;
    out[0] = {lows & 0x77777777, highs & 0x77777777, rest};
    out[1] = {out[0].low >> 16, out[0].high >> 16, rest >> 16};
}

__device__ __forceinline__ uint2 restore(const u32* sums) {
    return make_uint2(permute(sums[0], sums[1], 0x6420), permute(sums[0], sums[1], 0x7531));
}

__device__ __forceinline__ u32 times(const Factor& by, const Indices& x) {
    return permute(by.low[0], by.low[1], x.low) ^ permute(by.high[0], by.high[1], x.high) ^
           permute(by.rest, 0, x.rest);
}

// Adds the products of eight bytes from each of two sources. Sources go in pairs because the XOR
// instruction takes three inputs, so six lookups need only three XORs.
template <int ROWS, int WORDS>
__device__ __forceinline__ void add(u32 (&sums)[ROWS][WORDS], int word, const Arguments& job,
                                    u32 source, uint2 first, uint2 second) {
    Indices x[2], y[2];
    split(first.x, first.y, x);
    split(second.x, second.y, y);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            sums[row][word + half] ^= times(job.factors[source][row], x[half]) ^
                                      times(job.factors[source + 1][row], y[half]);
        }
    }
}

// For blocks and a range that are aligned to 16 bytes. A thread takes two vectors of each block.
template <int ROWS>
__device__ __forceinline__ void vectors(const Arguments& job) {
    const u64 mine = job.start + (u64(blockIdx.x) * 2 * THREADS + threadIdx.x) * 16;
    if (mine >= job.end) return;
    // A thread with no second vector computes the first twice, and stores it once.
    const bool both = mine + THREADS * 16 < job.end;
    const u64 at[2] = {mine, both ? mine + THREADS * 16 : mine};
    u32 sums[ROWS][8] = {};
#pragma unroll 1
    for (u32 source = 0; source < job.source_count; source += 2) {
        uint4 x[2], y[2];
#pragma unroll
        for (int v = 0; v < 2; v++) {
            x[v] = __ldg(reinterpret_cast<const uint4*>(job.sources[source] + at[v]));
            y[v] = __ldg(reinterpret_cast<const uint4*>(job.sources[source + 1] + at[v]));
        }
#pragma unroll
        for (int v = 0; v < 2; v++) {
            add(sums, 4 * v, job, source, {x[v].x, x[v].y}, {y[v].x, y[v].y});
            add(sums, 4 * v + 2, job, source, {x[v].z, x[v].w}, {y[v].z, y[v].w});
        }
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
        for (int v = 0; v < 2; v++) {
            if (v == 1 && !both) continue;
            uint4* to = reinterpret_cast<uint4*>(job.targets[row] + at[v]);
            const uint2 a = restore(&sums[row][4 * v]), b = restore(&sums[row][4 * v + 2]);
            const uint4 old = job.accumulate ? *to : make_uint4(0, 0, 0, 0);
            *to = make_uint4(old.x ^ a.x, old.y ^ a.y, old.z ^ b.x, old.w ^ b.y);
        }
    }
}

#define VECTORS(ROWS)                                                     \
    extern "C" __global__ void __launch_bounds__(THREADS)                 \
        vectors##ROWS(const __grid_constant__ Arguments job) {            \
        vectors<ROWS>(job);                                               \
    }
VECTORS(1)
VECTORS(2)
VECTORS(3)
VECTORS(4)

// For any addresses and range. A thread takes eight bytes, spaced so that a warp's are adjacent.
extern "C" __global__ void __launch_bounds__(THREADS) bytes(const __grid_constant__ Arguments job) {
    const u64 mine = job.start + u64(blockIdx.x) * 8 * THREADS + threadIdx.x;
    u32 sums[ROWS_MAX][2] = {};
#pragma unroll 1
    for (u32 source = 0; source < job.source_count; source += 2) {
        u32 words[2][2] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int which = i / 8, byte = i % 8;
            const u64 at = mine + byte * THREADS;
            const auto from = reinterpret_cast<const unsigned char*>(job.sources[source + which] + at);
            if (at < job.end) words[which][byte / 4] |= u32(__ldg(from)) << byte % 4 * 8;
        }
        add(sums, 0, job, source, {words[0][0], words[0][1]}, {words[1][0], words[1][1]});
    }
#pragma unroll
    for (int row = 0; row < ROWS_MAX; row++) {
        if (row >= job.rows) break;
        const uint2 words = restore(sums[row]);
#pragma unroll 1
        for (int byte = 0; byte < 8 && mine + byte * THREADS < job.end; byte++) {
            const auto to = reinterpret_cast<unsigned char*>(job.targets[row] + mine + byte * THREADS);
            *to = (job.accumulate ? *to : 0) ^ (byte < 4 ? words.x : words.y) >> byte % 4 * 8;
        }
    }
}
