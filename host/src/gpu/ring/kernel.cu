// The GPU's side of a batch: one launch, which lasts until that run of the batch has ended.
// control_block.rs has the same layout. After a change, run scripts/build_ptx.py.

typedef unsigned int u32;
typedef unsigned long long u64;

// Words of the control block. Those from ARRIVALS to COUNTED_EXITS are private to the kernel.
enum {
    STARTED = 0, ENDED, RELEASED, OVERLAPPED, GAVE_UP,
    ARRIVALS = 16, NEXT_COMMAND, EXITS, COUNTED_EXITS,
    HEARTBEAT = 32, CLOSED,
    COMMANDS = 48, RING_ENTRIES = 128, DONE = COMMANDS + RING_ENTRIES,
};

constexpr u32 THREADS = 512;
constexpr u32 WARPS = THREADS / 32;
// A slot's table has a source, a destination and a length for each of its segments.
constexpr u32 TABLE_WORDS = 3 * 256;
constexpr u32 TIMEOUT = 8;
// A warp moves a tile with all its loads in flight at once, which hides the latency of PCIe.
constexpr u32 LOADS = 8;
constexpr u32 TILE_BYTES = 32 * LOADS * sizeof(uint4);
// How long HEARTBEAT may stand still. This is for a stopped host: a live one ends stalls itself.
constexpr u64 SILENCE_LIMIT_NS = 60ull * 1000 * 1000 * 1000;

struct Launch {
    volatile u64 *control;
    const u64 *tables;
    volatile u32 *statuses;
    u64 status_count;
    u64 counted;
};

static __device__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

static __device__ u64 count(volatile u64 *control, u32 word, u64 amount) {
    return atomicAdd((u64 *)control + word, amount);
}

// Waits for command `number`, and returns its slot and its number of segments. 0 stops the block.
static __device__ u32 await_command(volatile u64 *control, u64 number) {
    u64 heartbeat = 0, last_change = now_ns();
    for (u32 round = 1;; round++) {
        if (u64 command = control[COMMANDS + number % RING_ENTRIES]; command >> 16 == number + 1) {
            __threadfence_system();
            return command & 0xffff;
        }
        if (round % 16 != 0) continue;
        if (control[CLOSED] || control[GAVE_UP]) return 0;
        if (u64 beat = control[HEARTBEAT]; beat != heartbeat) {
            heartbeat = beat;
            last_change = now_ns();
        } else if ((long long)(now_ns() - last_change) > (long long)SILENCE_LIMIT_NS) {
            control[GAVE_UP] = 1;
        }
        __nanosleep(500);
    }
}

// `from` and `to` are equal modulo 16, or modulo 8 if `to` is on the GPU, where narrow stores are cheap.
// Slots are reused, so no load may come from a cache.
static __device__ void copy_tile(const char *from, char *to, u32 length, u32 lane) {
    u32 head = min(length, (u32)(-(u64)from % sizeof(uint4)));
    u32 vectors = (length - head) / sizeof(uint4);
    u32 tail = head + vectors * sizeof(uint4);
    uint4 loaded[LOADS];
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
        if (i * 32 + lane < vectors) loaded[i] = __ldcv((const uint4 *)(from + head) + i * 32 + lane);
    }
    const bool is_aligned = (u64)(to + head) % sizeof(uint4) == 0;
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
        if (i * 32 + lane >= vectors) continue;
        char *vector = to + head + (i * 32 + lane) * sizeof(uint4);
        if (is_aligned) {
            *(uint4 *)vector = loaded[i];
        } else {
            ((uint2 *)vector)[0] = make_uint2(loaded[i].x, loaded[i].y);
            ((uint2 *)vector)[1] = make_uint2(loaded[i].z, loaded[i].w);
        }
    }
    if (lane < head) to[lane] = __ldcv(from + lane);
    if (tail + lane < length) to[tail + lane] = __ldcv(from + tail + lane);
}

// The warps take the tiles of all the segments in turn.
static __device__ void copy_segments(const u64 *table, u32 words) {
    u32 lane = threadIdx.x % 32, tile = threadIdx.x / 32;
    for (u32 i = 0; i < words; i += 3) {
        const u32 length = table[i + 2], tiles = (length + TILE_BYTES - 1) / TILE_BYTES;
        for (; tile < tiles; tile += WARPS) {
            u32 at = tile * TILE_BYTES;
            copy_tile((const char *)table[i] + at, (char *)table[i + 1] + at, min(TILE_BYTES, length - at), lane);
        }
        tile -= tiles;
    }
}

// A run is the next gridDim.x blocks to arrive, so launches at the same time still make whole runs.
static __device__ u64 join_run(volatile u64 *control) {
    const u64 arrival = count(control, ARRIVALS, 1), run = arrival / gridDim.x;
    const bool is_first = arrival % gridDim.x == 0;
    if (run > 0 && control[ENDED] < run) {
        // Waiting cannot deadlock: all blocks of the earlier runs have arrived already.
        while (control[ENDED] < run) __nanosleep(2000);
        if (is_first) control[OVERLAPPED] = run + 1;
    }
    __threadfence_system();
    if (is_first) control[STARTED] = run + 1;
    return run;
}

static __device__ void leave_run(const Launch &launch, u64 run) {
    volatile u64 *control = launch.control;
    if (launch.counted) count(control, COUNTED_EXITS, 1);
    __threadfence_system();
    if (count(control, EXITS, 1) + 1 != (run + 1) * gridDim.x) return;
    __threadfence();
    // The host closes a batch only between runs, so in neither case did it write these statuses.
    const u64 gave_up = control[GAVE_UP], closed = control[CLOSED];
    for (u64 i = 0; (gave_up || closed) && i < launch.status_count; i++) launch.statuses[i] = closed ? closed : TIMEOUT;
    control[RELEASED] = count(control, COUNTED_EXITS, 0);
    // The host may reuse the control block once it sees ENDED, so that must be the last access.
    __threadfence_system();
    control[ENDED] = run + 1;
}

// Each block takes the next command from a counter, so none waits for a block that is not resident.
// The bounds leave half of a multiprocessor's registers to the application.
extern "C" __global__ void __launch_bounds__(THREADS, 2) tutti_ring(Launch launch) {
    __shared__ u64 table[TABLE_WORDS];
    __shared__ u32 order;  // The block's current command.
    volatile u64 *control = launch.control;
    const bool leader = threadIdx.x == 0;
    u64 number = 0, run = leader ? join_run(control) : 0;
    // Commands left by a run that gave up refer to slots that other batches now have, so take none.
    const bool has_given_up = leader && control[GAVE_UP];
    for (;;) {
        if (leader) order = has_given_up ? 0 : await_command(control, number = count(control, NEXT_COMMAND, 1));
        __syncthreads();
        const u32 words = 3 * (order & 0x1ff), slot = order >> 9;
        if (!words) break;
        for (u32 i = threadIdx.x; i < words; i += THREADS) table[i] = __ldcv(launch.tables + slot * TABLE_WORDS + i);
        __syncthreads();
        copy_segments(table, words);
        __threadfence_system();
        __syncthreads();
        if (leader) {
            __threadfence_system();
            control[DONE + number % RING_ENTRIES] = number + 1;
        }
    }
    if (leader) leave_run(launch, run);
}

// For a Copier: copies the segments of one table, each block its own part, and exits.
extern "C" __global__ void __launch_bounds__(THREADS) tutti_copy(const u64 *all, u32 total, u32 words_per_block) {
    __shared__ u64 table[TABLE_WORDS];
    const u32 first = blockIdx.x * words_per_block, words = min(words_per_block, total - first);
    for (u32 i = threadIdx.x; i < words; i += THREADS) table[i] = __ldcv(all + first + i);
    __syncthreads();
    copy_segments(table, words);
}
