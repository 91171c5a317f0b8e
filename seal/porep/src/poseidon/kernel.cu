// Poseidon over the scalar field of BLS12-381, with one hash in each thread.
//
// A number is 9 limbs of 29 bits, in Montgomery form with R = 2^261. Products then add up in 64-bit
// columns with no carry between the multiplications, and a whole row of a matrix is reduced once.
// R is 70 times the modulus p, so numbers need not be less than p, and only the result is made so.
//
// The constants are in the order of their use:
//
//   R                              converts an input
//   width first round keys         the first with the domain tag added
//   for each full round            width keys, which follow its S-boxes, then its matrix by rows
//   for each partial round         1 key, the matrix's first row, then the rest of its first column
//
// The rest of a partial round's matrix is the identity. Each constant is padded to 12 limbs.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int THREADS = 64;
constexpr int LIMBS = 9;
constexpr int LIMB_BITS = 29;
constexpr u32 LIMB_MASK = (1u << LIMB_BITS) - 1;
constexpr int WIDTH_MAX = 12;
constexpr int HALF_FULL_ROUNDS = 4;

struct Number {
    u32 limbs[LIMBS];
};

struct alignas(16) Constant {
    Number value;
};

__device__ __forceinline__ constexpr u32 modulus(int limb) {
    constexpr u32 limbs[LIMBS] = {0x1, 0x1ffffff8, 0x1f96ffbf, 0x1b4805ff, 0x1d80553b,
                                  0xc0404d0, 0x1520cce7, 0xa6533af, 0x73eda7};
    return limbs[limb];
}

// In assembly, because the compiler widens some operands early, and then multiplies 64 bits by 64.
__device__ __forceinline__ void accumulate(u64 &column, u32 a, u32 b) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(column) : "r"(a), "r"(b));
}

// A sum of products that has not been reduced. A column has room for 6 products and a reduction.
struct Sum {
    u64 columns[2 * LIMBS] = {};

    __device__ __forceinline__ void add_product(const Number a, const Number b) {
#pragma unroll
        for (int i = 0; i < LIMBS; i++) {
#pragma unroll
            for (int j = 0; j < LIMBS; j++) accumulate(columns[i + j], a.limbs[i], b.limbs[j]);
        }
    }

    __device__ __forceinline__ void add_square(const Number a) {
#pragma unroll
        for (int i = 0; i < LIMBS; i++) {
            accumulate(columns[2 * i], a.limbs[i], a.limbs[i]);
#pragma unroll
            for (int j = i + 1; j < LIMBS; j++) accumulate(columns[i + j], 2 * a.limbs[i], a.limbs[j]);
        }
    }

    // Adds a number to what `reduce` will give.
    __device__ __forceinline__ void add(const Number a) {
#pragma unroll
        for (int i = 0; i < LIMBS; i++) columns[LIMBS + i] += a.limbs[i];
    }

    __device__ __forceinline__ void carry(int first) {
#pragma unroll
        for (int i = first; i < 2 * LIMBS - 1; i++) {
            columns[i + 1] += columns[i] >> LIMB_BITS;
            columns[i] &= LIMB_MASK;
        }
    }

    // Divides by R. The result is less than the sum / R + p.
    __device__ __forceinline__ Number reduce() {
#pragma unroll
        for (int i = 0; i < LIMBS; i++) {
            // The lowest limb of p is 1, so this multiple of p clears the column.
            const u32 multiple = -(u32)columns[i] & LIMB_MASK;
            columns[i + 1] += (columns[i] + multiple) >> LIMB_BITS;
#pragma unroll
            for (int j = 1; j < LIMBS; j++) accumulate(columns[i + j], multiple, modulus(j));
        }
        carry(LIMBS);
        Number result;
#pragma unroll
        for (int i = 0; i < LIMBS; i++) result.limbs[i] = (u32)columns[LIMBS + i];
        return result;
    }
};

// a * b + c
__device__ __forceinline__ Number multiply_add(const Number a, const Number b, const Number c) {
    Sum sum;
    sum.add_product(a, b);
    sum.add(c);
    return sum.reduce();
}

// x^5 + key
__device__ __forceinline__ Number s_box(const Number x, const Number key) {
    Number power = x;
#pragma unroll 1
    for (int i = 0; i < 2; i++) {
        Sum sum;
        sum.add_square(power);
        power = sum.reduce();
    }
    return multiply_add(power, x, key);
}

// Each thread's state. It is in shared memory so that loops can index it, and stay rolled up.
__shared__ u32 states[WIDTH_MAX][LIMBS][THREADS];

__device__ __forceinline__ Number get(int element) {
    Number x;
#pragma unroll
    for (int i = 0; i < LIMBS; i++) x.limbs[i] = states[element][i][threadIdx.x];
    return x;
}

__device__ __forceinline__ void set(int element, const Number x) {
#pragma unroll
    for (int i = 0; i < LIMBS; i++) states[element][i][threadIdx.x] = x.limbs[i];
}

__device__ __forceinline__ Number row_times_state(const Constant *row, int width) {
    Sum sum;
#pragma unroll 1
    for (int i = 0; i < width; i++) {
        if (i == 6) sum.carry(0);
        sum.add_product(row[i].value, get(i));
    }
    return sum.reduce();
}

__device__ __forceinline__ Number unpack(const u32 *words) {
    Number x;
#pragma unroll
    for (int i = 0; i < LIMBS; i++) {
        const int word = i * LIMB_BITS / 32;
        const u64 pair = words[word] | (word < 7 ? (u64)words[word + 1] << 32 : 0);
        x.limbs[i] = (u32)(pair >> i * LIMB_BITS % 32) & LIMB_MASK;
    }
    return x;
}

// Leaves Montgomery form. That gives a number of at most p, which is p only if it stands for 0.
__device__ __forceinline__ void pack(const Number montgomery, u32 *words) {
    Sum sum;
#pragma unroll
    for (int i = 0; i < LIMBS; i++) sum.columns[i] = montgomery.limbs[i];
    const Number x = sum.reduce();
    bool is_modulus = true;
#pragma unroll
    for (int i = 0; i < LIMBS; i++) is_modulus &= x.limbs[i] == modulus(i);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int limb = i * 32 / LIMB_BITS;
        const u64 pair = x.limbs[limb] | (u64)x.limbs[limb + 1] << LIMB_BITS;
        words[i] = is_modulus ? 0 : (u32)(pair >> i * 32 % LIMB_BITS);
    }
}

// Node n of hash h is `nodes[h * hash_stride + n * node_stride]`.
//
// No number outgrows its limbs. After a full round each is under 2p. A partial round adds less than
// 1.04p to all but the first, so after 57 of them they are under 62p. The S-boxes that follow give
// less than 41p, and from there the bound falls again.
extern "C" __global__ void __launch_bounds__(THREADS)
    poseidon(const u32 (*__restrict__ nodes)[8], u32 (*__restrict__ hashes)[8],
             const Constant *__restrict__ constants, u32 count, int arity, int partial_rounds,
             u32 hash_stride, u32 node_stride) {
    const u32 hash = blockIdx.x * THREADS + threadIdx.x;
    if (hash >= count) return;
    const int width = arity + 1;
    const Number radix = constants++->value;
    set(0, constants++->value);
#pragma unroll 1
    for (int i = 0; i < arity; i++) {
        const Number input = unpack(nodes[hash * hash_stride + i * node_stride]);
        set(1 + i, multiply_add(input, radix, constants++->value));
    }
    const int last_round = 2 * HALF_FULL_ROUNDS + partial_rounds - 1;
#pragma unroll 1
    for (int round = 0;; round++) {
        const bool is_partial = round >= HALF_FULL_ROUNDS && round < HALF_FULL_ROUNDS + partial_rounds;
        const int outputs = is_partial ? 1 : width;
#pragma unroll 1
        for (int i = 0; i < outputs; i++) set(i, s_box(get(i), constants++->value));
        Number mixed[WIDTH_MAX];
#pragma unroll 1
        for (int i = 0; i < outputs; i++, constants += width) {
            // The hash is element 1, so the last round needs only that row.
            if (round < last_round || i == 1) mixed[i] = row_times_state(constants, width);
        }
        if (round == last_round) return pack(mixed[1], hashes[hash]);
        if (is_partial) {
            const Number first = get(0);
#pragma unroll 1
            for (int i = 1; i < width; i++) set(i, multiply_add(constants++->value, first, get(i)));
        }
#pragma unroll 1
        for (int i = 0; i < outputs; i++) set(i, mixed[i]);
    }
}
