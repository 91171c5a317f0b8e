// The GPU's side of a batch: one launch, which lasts until the batch has ended.
// board.rs has the same layout. After a change, run scripts/build_ptx.py.

typedef unsigned int u32;
typedef unsigned long long u64;

// Words of the header.
enum { STARTED = 0, FINISHED = 1, VERDICT = 32, HEARTBEAT = 33, TICKETS = 64, EXITS = 65, GAVE_UP = 66 };

constexpr u32 THREADS = 512;
constexpr u32 WARPS = THREADS / 32;
constexpr u32 SLOT_BYTES = 512 << 10;
constexpr u32 SEGMENTS_MAX = 256;
constexpr u32 ORDER_GATHERS = 1u << 31;
// A warp moves a tile with all its loads in flight at once, which hides the latency of PCIe.
constexpr u32 LOADS = 8;
constexpr u32 TILE_BYTES = 32 * LOADS * sizeof(uint4);
// The host ends a stalled batch itself. This limit is for a host that has stopped.
constexpr u64 SILENCE_LIMIT_NS = 60ull * 1000 * 1000 * 1000;

struct Launch {
    volatile u32 *header;
    volatile u32 *orders;
    volatile u32 *done;
    const uint4 *segments;  // Device address (low, high), offset in the slot, length.
    char *slots;
    u64 orders_total;
};

static __device__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// The value of `word` once it is not 0, or 0 if the batch ends first.
static __device__ u32 await(volatile u32 *header, volatile u32 *word) {
    u32 heartbeat = 0;
    u64 heard = now_ns();
    for (u32 round = 1;; round++) {
        if (u32 value = *word) {
            __threadfence_system();
            return value;
        }
        if (round % 16 != 0) continue;
        if (header[VERDICT] || header[GAVE_UP]) return 0;
        if (u32 beat = header[HEARTBEAT]; beat != heartbeat) {
            heartbeat = beat;
            heard = now_ns();
        } else if ((long long)(now_ns() - heard) > (long long)SILENCE_LIMIT_NS) {
            header[GAVE_UP] = 1;
        }
        __nanosleep(500);
    }
}

// `from` and `to` are equal modulo 16. Slots are reused, so no load may come from a cache.
static __device__ void copy_tile(const char *from, char *to, u32 length, u32 lane) {
    u32 head = min(length, (u32)(-(u64)to % sizeof(uint4)));
    u32 vectors = (length - head) / sizeof(uint4);
    u32 tail = head + vectors * sizeof(uint4);
    uint4 held[LOADS];
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
        if (i * 32 + lane < vectors) held[i] = __ldcv((const uint4 *)(from + head) + i * 32 + lane);
    }
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
        if (i * 32 + lane < vectors) ((uint4 *)(to + head))[i * 32 + lane] = held[i];
    }
    if (lane < head) to[lane] = __ldcv(from + lane);
    if (tail + lane < length) to[tail + lane] = __ldcv(from + tail + lane);
}

// The warps take the tiles of all the segments in turn.
static __device__ void copy_segments(const uint4 *segments, u32 count, char *slot, bool gathers) {
    u32 lane = threadIdx.x % 32, tile = threadIdx.x / 32;
    for (u32 i = 0; i < count; i++) {
        uint4 segment = segments[i];
        char *device = (char *)((u64)segment.y << 32 | segment.x), *staged = slot + segment.z;
        u32 tiles = (segment.w + TILE_BYTES - 1) / TILE_BYTES;
        for (; tile < tiles; tile += WARPS) {
            u32 at = tile * TILE_BYTES, length = min(TILE_BYTES, segment.w - at);
            copy_tile((gathers ? device : staged) + at, (gathers ? staged : device) + at, length, lane);
        }
        tile -= tiles;
    }
}

// Blocks take orders by ticket, so none waits for a block that is not resident.
extern "C" __global__ void __launch_bounds__(THREADS) tutti_ring(Launch launch) {
    __shared__ uint4 segments[SEGMENTS_MAX];
    __shared__ u32 order, first_segment;
    volatile u32 *header = launch.header;
    const bool leader = threadIdx.x == 0;
    u32 ticket = 0;

    if (leader) {
        __threadfence_system();
        header[STARTED] = 1;
    }
    for (;;) {
        if (leader) {
            ticket = launch.orders_total ? atomicAdd((u32 *)header + TICKETS, 1) : 0;
            order = ticket < launch.orders_total ? await(header, launch.orders + 2ull * ticket + 1) : 0;
            if (order) first_segment = launch.orders[2ull * ticket];
        }
        __syncthreads();
        const u32 fields = order, count = fields & 0xffff, slot = (fields & ~ORDER_GATHERS) >> 16;
        if (!fields) break;
        if (threadIdx.x < count) segments[threadIdx.x] = __ldcv(launch.segments + first_segment + threadIdx.x);
        __syncthreads();
        copy_segments(segments, count, launch.slots + (u64)slot * SLOT_BYTES, fields & ORDER_GATHERS);
        __threadfence_system();
        __syncthreads();
        if (leader) {
            __threadfence_system();
            launch.done[ticket] = 1;
        }
    }
    if (!leader) return;
    // The host reuses the board once it sees FINISHED, so that is the last access of all.
    __threadfence_system();
    if (gridDim.x == 1 || atomicAdd((u32 *)header + EXITS, 1) == gridDim.x - 1) {
        await(header, header + VERDICT);
        __threadfence_system();
        header[FINISHED] = 1;
    }
}
