// Runs a kernel on one CPU thread. Each CUDA thread is a fiber, and blocks run one after another.
//
// A warp runs as far as it can before the next one starts, and the order of warps and lanes flips
// from one block to the next, so a missing barrier usually changes the answer.

#undef _FORTIFY_SOURCE  // It forbids jumping between stacks.

#include "runtime.h"

#include <link.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cfenv>
#include <cstring>
#include <string>

extern "C" void* __tls_get_addr(const size_t* module_and_offset);

namespace emulator {

Dimension thread_index, block_index, block_size, grid_size;
unsigned char* dynamic_shared;

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 1 << 19;
constexpr size_t kMaxShared = 256 << 10, kRedZone = 4096;
constexpr int kPoison = 0xff;  // NaN as a float or a double, -1 as an integer

struct Barrier {
  unsigned arrived, generation;
  int line;
};

struct Fiber {
  jmp_buf context;
  ucontext_t start;
  char* stack;
  bool started, done;
  const Barrier* waits_at;
  unsigned generation;
};

Fiber fibers[kMaxThreads];
Barrier block_barrier, warp_barriers[kMaxThreads / 32], group_barriers[kMaxThreads];
unsigned long long lanes[kMaxThreads / 32][2][32];
alignas(16) unsigned char shared_bytes[kRedZone + kMaxShared + kRedZone];
jmp_buf scheduler;
void (*body)(const unsigned long long*);
const unsigned long long* arguments;
std::string error;
bool backwards;

[[noreturn]] void fail(const std::string& message) {
  error = message + " (block " + std::to_string(block_index.x) + ", thread " +
          std::to_string(thread_index.x) + ")";
  _longjmp(scheduler, 1);
}

void yield() {
  if (!_setjmp(fibers[thread_index.x].context)) _longjmp(scheduler, 1);
}

// A fiber serves block after block, since making one costs system calls.
void serve() {
  for (;;) {
    body(arguments);
    fibers[thread_index.x].done = true;
    yield();
  }
}

void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.context, 1);
  if (!fiber.stack) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    fiber.stack = (char*)mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    mprotect(fiber.stack, 4096, PROT_NONE);
  }
  getcontext(&fiber.start);
  // Staggered, or the tops of all stacks would compete for the same cache lines.
  fiber.start.uc_stack = {fiber.stack, 0, kStackBytes - (&fiber - fibers) % 64 * 576};
  makecontext(&fiber.start, serve, 0);
  fiber.started = true;
  setcontext(&fiber.start);
}

void wait(Barrier& barrier, unsigned threads, int line) {
  if (barrier.arrived > 0 && barrier.line != line) {
    fail("threads wait at different barriers, lines " + std::to_string(barrier.line) + " and " +
         std::to_string(line));
  }
  Fiber& fiber = fibers[thread_index.x];
  fiber.waits_at = &barrier;
  fiber.generation = barrier.generation;
  barrier.line = line;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1, 0};
  yield();
}

// Returns whether any lane could go on.
bool run_warp(unsigned warp) {
  bool progress = false;
  for (bool again = true; again;) {
    again = false;
    for (unsigned lane = 0; lane < 32 && error.empty(); ++lane) {
      thread_index.x = warp * 32 + (backwards ? 31 - lane : lane);
      Fiber& fiber = fibers[thread_index.x];
      if (fiber.done || (fiber.waits_at && fiber.waits_at->generation == fiber.generation))
        continue;
      fiber.waits_at = nullptr;
      resume(fiber);
      progress = again = true;
    }
  }
  return progress;
}

void run_block() {
  const unsigned warps = block_size.x / 32;
  block_barrier = {};
  for (unsigned i = 0; i < warps; ++i) warp_barriers[i] = {};
  for (unsigned i = 0; i < block_size.x; ++i) group_barriers[i] = {};
  for (unsigned i = 0; i < block_size.x; ++i) fibers[i].done = false, fibers[i].waits_at = nullptr;
  for (bool progress = true; progress;) {
    progress = false;
    for (unsigned i = 0; i < warps; ++i) progress |= run_warp(backwards ? warps - 1 - i : i);
  }
  for (unsigned i = 0; i < block_size.x && error.empty(); ++i) {
    if (fibers[i].done) continue;
    error = "not all threads reach the barrier at line " + std::to_string(fibers[i].waits_at->line);
  }
}

// A kernel's static shared memory is the thread-local storage of its library.
struct StaticShared {
  const void* code;
  size_t module, size;

  // `dlpi_tls_data` would not do: it can be null while another thread loads a library.
  void* bytes() const {
    const size_t start[] = {module, 0};
    return __tls_get_addr(start);
  }
};

StaticShared find_static_shared(void (*touch)()) {
  StaticShared found = {(const void*)touch, 0, 0};
  const auto visit = [](dl_phdr_info* library, size_t, void* data) {
    StaticShared& found = *(StaticShared*)data;
    bool holds_code = false;
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      const size_t offset = (size_t)found.code - (library->dlpi_addr + segment.p_vaddr);
      if (segment.p_type == PT_LOAD && offset < segment.p_memsz) holds_code = true;
      if (segment.p_type == PT_TLS) found.size = segment.p_memsz;
    }
    found.module = library->dlpi_tls_modid;
    return int(holds_code);
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

// CuPy's kernels flush float32 subnormals to zero. The processor does so for float64 too.
void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

bool is_poison(const unsigned char* bytes, size_t size) {
  return bytes[0] == kPoison && std::memcmp(bytes, bytes + 1, size - 1) == 0;
}

}  // namespace

void require_bounds(unsigned threads, unsigned) {
  if (block_size.x > threads) fail("a block of this size needs __launch_bounds__ that allow it");
}

void sync_block(int line) { wait(block_barrier, block_size.x, line); }

const unsigned long long* exchange(unsigned mask, unsigned long long value, int line) {
  if (mask != ~0u) fail("only whole warps can exchange values");
  Barrier& barrier = warp_barriers[thread_index.x / 32];
  unsigned long long* values = lanes[thread_index.x / 32][barrier.generation % 2];
  values[thread_index.x % 32] = value;
  wait(barrier, 32, line);
  return values;
}

void sync_lanes(unsigned mask, int line) {
  if (mask == ~0u) return (void)exchange(mask, 0, line);
  if (!(mask >> thread_index.x % 32 & 1)) fail("a lane waits under a mask that leaves it out");
  const unsigned first = thread_index.x / 32 * 32 + __builtin_ctz(mask);
  wait(group_barriers[first], __builtin_popcount(mask), line);
}

extern "C" {

// The compiler's checks (-fsanitize=alignment,bounds) call these, with the source position first.
struct Position {
  const char* file;
  unsigned line;
};

void __ubsan_handle_type_mismatch_v1(const Position* at, void*) {
  fail("misaligned access at " + std::string(at->file) + ":" + std::to_string(at->line));
}

void __ubsan_handle_out_of_bounds(const Position* at, void*) {
  fail("index out of bounds at " + std::string(at->file) + ":" + std::to_string(at->line));
}

// Less the byte that `touch` writes to.
size_t static_shared_bytes(void (*touch)()) { return find_static_shared(touch).size - 1; }

// Returns what went wrong, or an empty string.
const char* launch(void (*run)(const unsigned long long*), void (*touch)(),
                   const unsigned long long* slots, unsigned blocks, unsigned threads,
                   size_t dynamic_bytes) {
  const StaticShared statics = find_static_shared(touch);
  body = run, arguments = slots, grid_size = {blocks}, block_size = {threads};
  dynamic_shared = shared_bytes + kRedZone;
  error.clear();
  std::fenv_t environment;
  std::fegetenv(&environment);
  flush_subnormals();
  for (block_index.x = 0; block_index.x < blocks && error.empty(); ++block_index.x) {
    std::memset(statics.bytes(), kPoison, statics.size);
    std::memset(shared_bytes, kPoison, kRedZone + dynamic_bytes + kRedZone);
    backwards = !backwards;
    run_block();
    if (!is_poison(shared_bytes, kRedZone) ||
        !is_poison(dynamic_shared + dynamic_bytes, kRedZone)) {
      error = "write outside the dynamic shared memory";
    }
  }
  std::fesetenv(&environment);
  if (!error.empty()) {
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  return error.c_str();
}

}  // extern "C"

}  // namespace emulator
