// Other ways to move the same bytes, measured as `tutti bench` does. compare.py builds and runs this.
//
//   gpu_peers copy read|write SIZE SECONDS
//   gpu_peers pwrite FILE SIZE SECONDS
//   gpu_peers threads|batch FILE SIZE SECONDS BLOCK_BYTES THREADS sequential|random
//
// It prints the bytes per second and the CPU seconds per GB. Exit status 77 means no cuFile here.

#include <cuda_runtime.h>
#include <cufile.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

// In compatibility mode, cuFile hangs with more than this in batches at once.
constexpr unsigned IN_BATCHES = 64;
constexpr size_t WRITERS = 16, WRITE_BYTES = 512 << 10;

static void expect(bool holds, const char *what, int status = 1) {
    if (holds) return;
    fprintf(stderr, "%s: %s\n", status == 77 ? "skipped" : "error", what);
    _exit(status);
}

static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// `work` runs until the time that it is given, and returns the bytes that it moved.
static void measure(double seconds, const std::function<size_t(double)> &work) {
    work(now() + seconds / 3);
    const double start = now(), cpu = clock();
    const double bytes = work(start + seconds);
    printf("%f %f\n", bytes / (now() - start), (clock() - cpu) / CLOCKS_PER_SEC / bytes * 1e9);
}

static void copy(bool reads, size_t size, double seconds) {
    void *host, *device;
    expect(!cudaMallocHost(&host, size) && !cudaMalloc(&device, size), "cannot allocate");
    measure(seconds, [&](double end) {
        size_t bytes = 0;
        for (; now() < end; bytes += size) {
            expect(!cudaMemcpy(reads ? device : host, reads ? host : device, size, cudaMemcpyDefault), "cannot copy");
        }
        return bytes;
    });
}

// Overwrites one file from host memory, with each thread in a part of its own.
static void write_file(const char *path, size_t size, double seconds) {
    const int file = open(path, O_WRONLY);
    const size_t share = size / WRITERS / WRITE_BYTES * WRITE_BYTES;
    expect(file >= 0 && share > 0, "cannot open the file, or it is too small");
    measure(seconds, [&](double end) {
        std::atomic<size_t> bytes{0};
        std::vector<std::thread> all;
        while (all.size() < WRITERS) {
            all.emplace_back([&, start = all.size() * share] {
                const std::vector<char> source(WRITE_BYTES, 1);
                for (size_t at = 0; now() < end; at = (at + WRITE_BYTES) % share, bytes += WRITE_BYTES) {
                    expect(pwrite(file, source.data(), WRITE_BYTES, start + at) == WRITE_BYTES, "cannot write");
                }
            });
        }
        for (auto &thread : all) thread.join();
        return bytes.load();
    });
}

// A file, and where each of its blocks goes.
struct Load {
    CUfileHandle_t file;
    char *device;
    size_t block_bytes;
    std::vector<size_t> order, slots;
    std::atomic<size_t> next{0};

    void read_one() {
        const size_t block = order[next++ % order.size()];
        const ssize_t got = cuFileRead(file, device, block_bytes, block * block_bytes, slots[block] * block_bytes);
        expect(got == (ssize_t)block_bytes, "cuFileRead failed");
    }

    void read_batch(CUfileBatchHandle_t batch, unsigned count) {
        std::vector<CUfileIOParams_t> reads(count);
        CUfileIOEvents_t events[IN_BATCHES];
        size_t at = next.fetch_add(count);
        for (auto &read : reads) {
            const size_t block = order[at++ % order.size()];
            read.mode = CUFILE_BATCH, read.opcode = CUFILE_READ, read.fh = file;
            read.u.batch = {device, off_t(block * block_bytes), off_t(slots[block] * block_bytes), block_bytes};
        }
        expect(!cuFileBatchIOSubmit(batch, count, reads.data(), 0).err, "cuFile refuses a batch", 77);
        for (unsigned left = count, ended; left; left -= ended) {
            ended = left;
            expect(!cuFileBatchIOGetStatus(batch, left, &ended, events, nullptr).err, "a batch failed");
            for (unsigned i = 0; i < ended; i++) expect(events[i].ret == block_bytes, "a read of a batch failed");
        }
    }

    size_t read_until(double end, unsigned threads, bool batches) {
        const size_t before = next;
        std::vector<std::thread> all;
        while (all.size() < threads) {
            all.emplace_back([&] {
                CUfileBatchHandle_t batch;
                expect(!cudaSetDevice(0), "no GPU");
                if (batches) expect(!cuFileBatchIOSetUp(&batch, IN_BATCHES).err, "cuFile has no batches", 77);
                while (now() < end) batches ? read_batch(batch, IN_BATCHES / threads) : read_one();
                if (batches) cuFileBatchIODestroy(batch);
            });
        }
        for (auto &thread : all) thread.join();
        return (next - before) * block_bytes;
    }

    void verify(int plain_fd) {
        std::vector<char> stored(block_bytes), loaded(block_bytes);
        for (size_t i = 0; i < std::min(next.load(), order.size()); i += 61) {
            expect(pread(plain_fd, stored.data(), block_bytes, order[i] * block_bytes) > 0, "cannot read");
            cudaMemcpy(loaded.data(), device + slots[order[i]] * block_bytes, block_bytes, cudaMemcpyDefault);
            expect(stored == loaded, "cuFile gave wrong bytes");
        }
    }
};

int main(int count, char **arguments) {
    expect(count == 5 || count == 8, "see the top of gpu_peers.cu for the arguments");
    expect(!cudaFree(nullptr), "no GPU", 77);
    const std::string mode = arguments[1];
    const size_t size = std::stoull(arguments[3]);
    const double seconds = std::stod(arguments[4]);
    if (mode == "copy") return copy(!strcmp(arguments[2], "read"), size, seconds), 0;
    if (mode == "pwrite") return write_file(arguments[2], size, seconds), 0;

    Load load;
    load.block_bytes = std::stoull(arguments[5]);
    load.order.resize(size / load.block_bytes);
    std::iota(load.order.begin(), load.order.end(), 0);
    load.slots = load.order;
    std::mt19937_64 random;
    std::shuffle(load.slots.begin(), load.slots.end(), random);
    if (!strcmp(arguments[7], "random")) std::shuffle(load.order.begin(), load.order.end(), random);

    CUfileDescr_t file = {};
    file.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, file.handle.fd = open(arguments[2], O_RDONLY | O_DIRECT);
    expect(file.handle.fd >= 0 && !cudaMalloc(&load.device, size), "cannot open the file or allocate");
    expect(!cuFileDriverOpen().err && !cuFileHandleRegister(&load.file, &file).err, "cuFile refuses the file", 77);
    // Registered memory is faster, and without it cuFile still works.
    cuFileBufRegister(load.device, size, 0);
    measure(seconds, [&](double end) { return load.read_until(end, std::stoul(arguments[6]), mode == "batch"); });
    load.verify(open(arguments[2], O_RDONLY));
    fflush(stdout);
    _exit(0);
}
