// Lets tiles.py list the candidate tiles, time them and choose among them.
#include "tile_rows.h"

#include <ctime>
#include <numeric>
#include <vector>

#include "kernels.h"

int32_t tile_limits[] = {TILE_LIMITS[0], TILE_LIMITS[0], TILE_LIMITS[0], TILE_LIMITS[0]};

namespace {

// The trials are parts of a prefill, on zeros, and take about a millisecond each.
constexpr int TOKENS = 48, INPUTS = 1024, OUTPUTS = 512, GROUP = 32, CONTEXT = 512, HEADS = 4, HEAD_DIM = 128, BLOCK = 16;
constexpr int STRIDE = INPUTS + 16;

struct alignas(64) Buffers {
  float input[TOKENS * STRIDE], output[TOKENS * STRIDE], workspace[TOKENS * STRIDE], scales[OUTPUTS * INPUTS / GROUP];
  uint16_t stored[INPUTS * OUTPUTS];
};

void multiply(Buffers& buffers, Dtype dtype) {
  int32_t groups[4 + INPUTS / GROUP] = {INPUTS / GROUP, INPUTS, false, InputGroups::IN_INT8};
  for (int group = 0; group < INPUTS / GROUP; group++) groups[4 + group] = (group + 1) * GROUP;
  const bool has_groups = dtype == INT4 || (dtype == INT8 && tgi_has_vnni());
  const Weights weights{buffers.stored, buffers.scales, nullptr, has_groups ? reinterpret_cast<InputGroups*>(groups) : nullptr};
  linear({buffers.input, buffers.output, weights, buffers.workspace, STRIDE, STRIDE, INPUTS, OUTPUTS, dtype}, TOKENS);
}

void attend(Buffers& buffers) {
  int32_t block_table[CONTEXT / BLOCK], table_starts[TOKENS] = {};
  std::iota(block_table, block_table + CONTEXT / BLOCK, 0);
  TokenPositions positions[TOKENS];
  for (int token = 0; token < TOKENS; token++) positions[token] = {CONTEXT - TOKENS + token, CONTEXT - TOKENS + token};
  const PagedMetadata metadata{block_table, table_starts, positions};
  Attention p{};
  p.query = p.key = p.value = {buffers.input, STRIDE, HEAD_DIM}, p.output = {buffers.output, STRIDE, HEAD_DIM};
  p.keys = buffers.stored, p.values = buffers.stored + CONTEXT * HEAD_DIM, p.metadata = &metadata;
  p.heads = HEADS, p.kv_heads = 1, p.head_dim = HEAD_DIM, p.block_size = BLOCK, p.dtype = BFLOAT16;
  attention(p, TOKENS);
}

// Other processes do not count in this clock.
int64_t thread_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

// Returns 0 after the last candidate.
extern "C" int tgi_tile_candidate(int index) { return index < int(std::size(TILE_LIMITS)) ? TILE_LIMITS[index] : 0; }

extern "C" void tgi_set_tile_rows(int kernel, int rows) { tile_limits[kernel] = rows; }

// Returns the nanoseconds that a kernel's trial takes on the calling thread.
extern "C" int tgi_time_tiles(int kernel) {
  std::vector<Buffers> buffers(1);
  const Dtype floats = tgi_has_fast_bfloat16() ? BFLOAT16 : FLOAT16;
  const int64_t start = thread_nanoseconds();
  if (kernel == ATTENTION_TILES) attend(buffers[0]);
  else multiply(buffers[0], kernel == FLOAT_TILES ? floats : kernel == INT8_TILES ? INT8 : INT4);
  return thread_nanoseconds() - start;
}
