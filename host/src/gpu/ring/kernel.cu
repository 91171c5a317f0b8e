// The GPU's side of a batch: one launch, which lasts until that run of the batch has ended.
// board.rs has the same layout. After a change, run scripts/build_ptx.py.

typedef unsigned int u32;
typedef unsigned long long u64;

// Words of the board. Only blocks use those from ARRIVALS to COUNTED_EXITS.
enum {
    STARTED = 0, ENDED, RELEASED, OVERLAPPED, GAVE_UP,
    ARRIVALS = 16, TICKETS, EXITS, COUNTED_EXITS,
    HEARTBEAT = 32, CLOSED,
    ORDERS = 48, RING = 128, DONE = ORDERS + RING,
};

constexpr u32 THREADS = 512;
constexpr u32 WARPS = THREADS / 32;
// A slot's table has a source, a destination and a length for each of its segments.
constexpr u32 TABLE_WORDS = 3 * 256;
constexpr u32 TIMEOUT = 8;
// A warp moves a tile with all its loads in flight at once, which hides the latency of PCIe.
constexpr u32 LOADS = 8;
constexpr u32 TILE_BYTES = 32 * LOADS * sizeof(uint4);
// The host ends a stalled batch itself. This limit is for a host that has stopped.
constexpr u64 SILENCE_LIMIT_NS = 60ull * 1000 * 1000 * 1000;

struct Launch {
    volatile u64 *board;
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

static __device__ u64 count(volatile u64 *board, u32 word, u64 amount) {
    return atomicAdd((u64 *)board + word, amount);
}

// The slot and the number of segments of an order. 0 stops the block.
static __device__ u32 await_order(volatile u64 *board, u64 ticket) {
    u64 heartbeat = 0, heard = now_ns();
    for (u32 round = 1;; round++) {
        if (u64 order = board[ORDERS + ticket % RING]; order >> 16 == ticket + 1) {
            __threadfence_system();
            return order & 0xffff;
        }
        if (round % 16 != 0) continue;
        if (board[CLOSED] || board[GAVE_UP]) return 0;
        if (u64 beat = board[HEARTBEAT]; beat != heartbeat) {
            heartbeat = beat;
            heard = now_ns();
        } else if ((long long)(now_ns() - heard) > (long long)SILENCE_LIMIT_NS) {
            board[GAVE_UP] = 1;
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
static __device__ u64 join_run(volatile u64 *board) {
    const u64 arrival = count(board, ARRIVALS, 1), run = arrival / gridDim.x;
    const bool opens = arrival % gridDim.x == 0;
    if (run > 0 && board[ENDED] < run) {
        // All blocks of the earlier runs have arrived, so those end without this one.
        while (board[ENDED] < run) __nanosleep(2000);
        if (opens) board[OVERLAPPED] = run + 1;
    }
    __threadfence_system();
    if (opens) board[STARTED] = run + 1;
    return run;
}

static __device__ void leave_run(const Launch &launch, u64 run) {
    volatile u64 *board = launch.board;
    if (launch.counted) count(board, COUNTED_EXITS, 1);
    __threadfence_system();
    if (count(board, EXITS, 1) + 1 != (run + 1) * gridDim.x) return;
    __threadfence();
    // The host closes a board only between runs, so in both cases it has not seen this one through.
    const u64 gave_up = board[GAVE_UP], closed = board[CLOSED];
    for (u64 i = 0; (gave_up || closed) && i < launch.status_count; i++) launch.statuses[i] = closed ? closed : TIMEOUT;
    board[RELEASED] = count(board, COUNTED_EXITS, 0);
    // The host may reuse the board once it sees this, so it is the last access of all.
    __threadfence_system();
    board[ENDED] = run + 1;
}

// Blocks take orders by ticket, so none waits for a block that is not resident.
extern "C" __global__ void __launch_bounds__(THREADS) tutti_ring(Launch launch) {
    __shared__ u64 table[TABLE_WORDS];
    __shared__ u32 order;
    volatile u64 *board = launch.board;
    const bool leader = threadIdx.x == 0;
    u64 ticket = 0, run = leader ? join_run(board) : 0;
    // Orders that are left from a run that gave up name slots that other batches now have.
    const bool dead = leader && board[GAVE_UP];
    for (;;) {
        if (leader) order = dead ? 0 : await_order(board, ticket = count(board, TICKETS, 1));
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
            board[DONE + ticket % RING] = ticket + 1;
        }
    }
    if (leader) leave_run(launch, run);
}

// For a Copier: moves the segments of one table and ends. Each block takes `share` of its words.
extern "C" __global__ void __launch_bounds__(THREADS) tutti_copy(const u64 *all, u32 total, u32 share) {
    __shared__ u64 table[TABLE_WORDS];
    const u32 first = blockIdx.x * share, words = min(share, total - first);
    for (u32 i = threadIdx.x; i < words; i += THREADS) table[i] = __ldcv(all + first + i);
    __syncthreads();
    copy_segments(table, words);
}
