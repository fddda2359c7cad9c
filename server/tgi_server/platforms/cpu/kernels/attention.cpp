// Causal attention over a paged cache, read in place. One routine serves prompts and single tokens.
// Keys are [block][kv head][panel of tokens][head_dim][PANEL]; values are [block][kv head][token][head_dim].
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "vector.h"

namespace {

struct Problem : Attention, Places {
  int64_t tokens;

  // Where a block of one head starts, in either cache.
  int64_t block_offset(int64_t token, int64_t kv_head, int64_t position) const {
    return (tables[table_starts[token] + position / block_size] * kv_heads + kv_head) * block_size * head_dim;
  }
  // The same for `count` panels from `position` on, without a division for each.
  const int64_t* panel_offsets(int64_t token, int64_t kv_head, int64_t position, int64_t count) const {
    static thread_local std::vector<int64_t> offsets;
    offsets.resize(count);
    const int32_t* block = tables + table_starts[token] + position / block_size;
    int64_t slot = position % block_size;
    for (int64_t& offset : offsets) {
      offset = ((*block * kv_heads + kv_head) * block_size + slot) * head_dim;
      if ((slot += PANEL) == block_size) slot = 0, block++;
    }
    return offsets.data();
  }
  int64_t first_visible(int64_t token) const { return window ? std::max<int64_t>(0, positions[token] + 1 - window) : 0; }
};

// Rows of one request that share a kv head: row r is token r / group, and query head r % group of the group.
struct Rows {
  int64_t first;
  int count;
};

// To limit * tanh(score / limit).
void cap(float* scores, int64_t length, float limit) {
  for (int64_t at = 0; at < length; at += LANES) {
    const Floats given = load(scores + at), decay = exponential((given < 0 ? given : -given) * (2 / limit));
    const Floats size = limit * (1 - decay) / (1 + decay);
    store(scores + at, given < 0 ? -size : size);
  }
}

// Turns scores into unnormalised weights, and returns their sum.
float weigh(float* scores, int64_t length) {
  Floats peaks = splat(-INFINITY), sums = {};
  for (int64_t at = 0; at < length; at += LANES) peaks = load(scores + at) > peaks ? load(scores + at) : peaks;
  const float peak = peak_of_lanes(peaks);
  for (int64_t at = 0; at < length; at += LANES) {
    const Floats weights = exponential(load(scores + at) - peak);
    store(scores + at, weights);
    sums += weights;
  }
  return sum_of_lanes(sums);
}

template <class Stored>
void store_token(const Problem& p, int64_t token) {
  const int64_t position = p.positions[token], slot = position % p.block_size;
  for (int64_t head = 0; head < p.kv_heads; head++) {
    const int64_t block = p.block_offset(token, head, position);
    Stored* keys = static_cast<Stored*>(p.keys) + block + slot / PANEL * PANEL * p.head_dim + slot % PANEL;
    Stored* values = static_cast<Stored*>(p.values) + block + slot * p.head_dim;
    for (int64_t d = 0; d < p.head_dim; d++) {
      narrow(keys + d * PANEL, p.key.at(token, head)[d]);
      narrow(values + d, p.value.at(token, head)[d]);
    }
  }
}

template <int ROWS, class Stored>
__attribute__((noinline)) void attend(const Problem& p, int64_t first_row, int64_t kv_head) {
  const int64_t group = p.heads / p.kv_heads, dim = p.head_dim, first_token = first_row / group;
  const int64_t first_visible = p.first_visible(first_token), begin = first_visible / PANEL * PANEL;
  const int64_t end = p.positions[(first_row + ROWS - 1) / group] + 1;
  const int64_t length = (end - begin + PANEL - 1) / PANEL * PANEL;
  float *queries = thread_buffer<Problem>(ROWS * (dim + length)), *scores = queries + ROWS * dim, *outputs[ROWS], totals[ROWS];

  for (int row = 0; row < ROWS; row++) {
    const int64_t token = (first_row + row) / group, head = kv_head * group + (first_row + row) % group;
    for (int64_t d = 0; d < dim; d++) queries[row * dim + d] = p.query.at(token, head)[d] * p.scale;
    outputs[row] = p.output.at(token, head);
  }
  const int64_t panels = length / PANEL, *offsets = p.panel_offsets(first_token, kv_head, begin, panels);
  const Stored *keys = static_cast<const Stored*>(p.keys), *values = static_cast<const Stored*>(p.values);
  // A prompt's later tiles find the blocks in the cache.
  const bool is_cold = first_token == 0 || p.table_starts[first_token - 1] != p.table_starts[first_token];

  for (int64_t panel = 0; panel < panels; panel++) {
    // Blocks lie scattered, where the hardware cannot foresee them.
    for (int64_t at = 0; is_cold && at < PANEL * dim; at += 64 / sizeof(Stored)) {
      __builtin_prefetch(keys + offsets[std::min(panel + 2, panels - 1)] + at);
      __builtin_prefetch(values + offsets[panel] + at, 0, 2);
    }
    Tile<ROWS, 1> tile;
    tile.add(queries, dim, keys + offsets[panel], PANEL, 0, dim);
    UNROLL for (int row = 0; row < ROWS; row++) tile.write(row, scores + row * length + panel * PANEL);
  }
  for (int row = 0; row < ROWS; row++) {
    const int64_t token = (first_row + row) / group;
    float* own = scores + row * length;
    if (p.softcap) cap(own, length, p.softcap);
    std::fill(own, own + p.first_visible(token) - begin, -INFINITY);
    std::fill(own + p.positions[token] + 1 - begin, own + length, -INFINITY);
    totals[row] = weigh(own, length);
  }
  // Only slots that this request wrote are read: what an earlier owner left there may be NaN.
  for (int64_t d = 0; d < dim; d += PANEL) {
    Tile<ROWS, 1> tile;
    for (int64_t panel = 0; panel < panels; panel++)
      tile.add(scores + panel * PANEL, length, values + offsets[panel] + d, dim, 0,
               std::min<int64_t>(PANEL, end - begin - panel * PANEL));
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(outputs[row] + d + v * LANES, tile.sums[row][v] / totals[row]);
    }
  }
}

template <class Stored>
void run(const Problem& p) {
  const int64_t group = p.heads / p.kv_heads;
  std::vector<Rows> tiles;
  for (int64_t token = 0, next; token < p.tokens; token = next) {
    for (next = token + 1; next < p.tokens && p.table_starts[next] == p.table_starts[token];) next++;
    if (p.table_starts[token] >= 0)
      for (int64_t row = token * group; row < next * group; row += TILE_ROWS)
        tiles.push_back({row, static_cast<int>(std::min<int64_t>(TILE_ROWS, next * group - row))});
  }
  const int64_t count = tiles.size();
#pragma omp for
  for (int64_t token = 0; token < p.tokens; token++) {
    if (p.table_starts[token] >= 0) store_token<Stored>(p, token);
    else std::fill_n(p.output.at(token, 0), p.heads * p.head_dim, 0.f);
  }
#pragma omp for schedule(dynamic)
  for (int64_t task = 0; task < count * p.kv_heads; task++) {
    const Rows rows = tiles[task % count];
    with_rows(rows.count, [&](auto constant) { attend<constant.value, Stored>(p, rows.first, task / count); });
  }
}

}  // namespace

void attention(const Attention& arguments, int64_t tokens) {
  const Problem problem{arguments, *arguments.places, tokens};
  if (arguments.dtype == FLOAT32) run<float>(problem);
  else if (arguments.dtype == BFLOAT16) run<BFloat16>(problem);
  else run<Float16>(problem);
}
