// Causal paged attention, which reads the KV cache in place. One routine serves both prefill and decode.
// Keys are [block][kv head][panel of tokens][head_dim][PANEL]; values are [block][kv head][token][head_dim].
// Latent attention has only keys, laid out as values are. Their first `rank` columns are its values.
// In an 8-bit cache, each panel of tokens is followed by their scales, in bfloat16.
#include <algorithm>
#include <cmath>
#include <vector>

#include "tile.h"

namespace {

// Blocks are scattered in memory, so the hardware cannot predict them. They are prefetched this many panels early.
constexpr int64_t LOOK_AHEAD = 4;

struct Problem : Attention, PagedMetadata {
  int64_t tokens;
  int64_t token_size;  // what one head of one token takes in the cache, with its scale

  // Returns the offset of one head's block, which is the same in the key and the value cache.
  int64_t block_offset(int64_t token, int64_t kv_head, int64_t position) const {
    return (block_table[table_starts[token] + position / block_size] * kv_heads + kv_head) * block_size * token_size;
  }
  // Returns whether a token follows the one before it in one request. It may have its own copy of the block
  // table, as a draft token does.
  bool continues(int64_t token) const {
    const int32_t start = table_starts[token], before = table_starts[token - 1];
    if (start == before) return true;
    if (start < 0 || before < 0 || positions[token].own != positions[token - 1].own + 1) return false;
    const int32_t last = positions[token - 1].last_visible;
    return last <= positions[token].last_visible &&
           std::equal(block_table + before, block_table + before + last / block_size + 1, block_table + start);
  }
  int64_t first_visible(int64_t token) const {
    if (!window) return 0;
    const int64_t position = positions[token].own;
    return is_chunked ? position / window * window : std::max<int64_t>(0, position + 1 - window);
  }
};

// Query rows of one request that share a KV head. Row r is token r / group and head r % group of the group.
struct Rows {
  int64_t first;
  int count;
};

// A tile's queries, scores or outputs. They are [panel][row][PANEL], so a product reads them as one stream.
struct Matrix {
  float* data;
  int64_t panels, rows;

  int64_t size() const { return panels * rows * PANEL; }
  float* at(int64_t row, int64_t column) const { return data + (column / PANEL * rows + row) * PANEL + column % PANEL; }

  // Replaces each vector by what `change` makes of it, its row and its first column.
  template <class Change>
  INLINE void update(Change change) const {
    float* vector = data;
    for (int64_t column = 0; column < panels * PANEL; column += PANEL) {
      for (int64_t row = 0; row < rows; row++) {
        UNROLL for (int lane = 0; lane < PANEL; lane += LANES, vector += LANES) store(vector, change(load(vector), row, column + lane));
      }
    }
  }
};

// Soft-caps each score to limit * tanh(score / limit).
void soft_cap(Matrix scores, float limit) {
  scores.update([&](Floats score, int64_t, int64_t) {
    const Floats decay = exponential((score < 0 ? score : -score) * (2 / limit)), size = limit * (1 - decay) / (1 + decay);
    return score < 0 ? -size : size;
  });
}

// Subtracts from each score its row's slope times its distance from the query, whose own score is at `own`.
void add_alibi(Matrix scores, const float* slopes, const int64_t* own) {
  Floats lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  scores.update([&](Floats score, int64_t row, int64_t column) {
    return multiply_add(splat(slopes[row]), lanes + float(column - own[row]), score);
  });
}

// Turns scores into unnormalized softmax weights, and gives each row's sum with the weight of its sink.
void softmax_weights(Matrix scores, const float* sinks, float* totals) {
  Floats maxima[MAX_TILE_ROWS], sums[MAX_TILE_ROWS] = {};
  for (int row = 0; row < scores.rows; row++) maxima[row] = splat(sinks[row]);
  for (const float* score = scores.data; score < scores.data + scores.size();) {
    for (int row = 0; row < scores.rows; row++) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++, score += LANES) maxima[row] = larger(load(score), maxima[row]);
    }
  }
  for (int row = 0; row < scores.rows; row++) maxima[row] = splat(max_of_lanes(maxima[row]));
  scores.update([&](Floats score, int64_t row, int64_t) {
    const Floats weight = exponential(score - maxima[row]);
    sums[row] += weight;
    return weight;
  });
  for (int row = 0; row < scores.rows; row++) totals[row] = sum_of_lanes(sums[row]) + exponential(sinks[row] - maxima[row])[0];
}

template <class Stored>
constexpr bool HAS_SCALES = sizeof(Stored) == 1;

// Stores one head's vector in a panel, whose elements for it lie `step` apart from `first` on.
template <class Stored>
INLINE void store_head(const float* vector, int64_t dim, Stored* panel, int64_t slot, int64_t first, int64_t step) {
  if constexpr (HAS_SCALES<Stored>) {
    int32_t peak = 0;  // as integers, a NaN is the largest magnitude, and so reaches the scale
    for (int64_t d = 0; d < dim; d++) peak = std::max(peak, read_as<int32_t>(vector + d) & 0x7fffffff);
    BFloat16* stored = reinterpret_cast<BFloat16*>(panel + PANEL * dim) + slot;
    store_scalar(stored, std::max(read_as<float>(&peak), 1e-20f) / Stored::LARGEST);
    const uint32_t bits = uint32_t(stored->bits) << 16;
    for (int64_t d = 0; d < dim; d++)
      store_scalar(panel + first + d * step, std::clamp(vector[d] / read_as<float>(&bits), -Stored::LARGEST, Stored::LARGEST));
  } else {
    for (int64_t d = 0; d < dim; d++) store_scalar(panel + first + d * step, vector[d]);
  }
}

template <class Stored>
void store_token(const Problem& p, int64_t token) {
  const int64_t position = p.positions[token].own, slot = position % PANEL, dim = p.head_dim;
  for (int64_t head = 0; head < p.kv_heads; head++) {
    const int64_t panel = p.block_offset(token, head, position) + (position % p.block_size - slot) * p.token_size;
    Stored* keys = static_cast<Stored*>(p.keys) + panel;
    if (p.rank) {
      store_head(p.key.at(token, head), dim, keys, slot, slot * dim, 1);
      continue;
    }
    store_head(p.key.at(token, head), dim, keys, slot, slot, PANEL);
    store_head(p.value.at(token, head), dim, static_cast<Stored*>(p.values) + panel, slot, slot * dim, 1);
  }
}

// Multiplies the scores or weights of an 8-bit cache's tokens by those tokens' scales.
template <class Stored>
void apply_scales(Matrix scores, const Stored* const* panels, int64_t dim) {
  if constexpr (HAS_SCALES<Stored>) {
    scores.update([&](Floats score, int64_t, uint64_t token) {
      const auto* scales = reinterpret_cast<const BFloat16*>(panels[token / PANEL] + PANEL * dim);
      return score * (load(scales + token % PANEL) * Stored::UNIT);
    });
  }
}

// Lists the panels of keys from `position` on, then those of values, and then LOOK_AHEAD more to prefetch.
template <class Stored>
const Stored** list_panels(const Problem& p, int64_t token, int64_t kv_head, int64_t position, int64_t count) {
  static thread_local std::vector<const Stored*> list;
  list.resize(2 * count + LOOK_AHEAD + 1);
  const Stored **panels = list.data(), *keys = static_cast<const Stored*>(p.keys);
  const Stored* values = p.rank ? keys : static_cast<const Stored*>(p.values);
  const int32_t* block = p.block_table + p.table_starts[token] + position / p.block_size;
  for (int64_t panel = 0, slot = position % p.block_size; panel < count; panel++) {
    const int64_t offset = ((*block * p.kv_heads + kv_head) * p.block_size + slot) * p.token_size;
    panels[panel] = keys + offset, panels[count + panel] = values + offset;
    if ((slot += PANEL) == p.block_size) slot = 0, block++;
  }
  std::fill_n(panels + 2 * count, LOOK_AHEAD + 1, panels[0]);
  return panels;
}

template <int ROWS, class Stored>
__attribute__((noinline)) void score_keys(Matrix queries, const Stored* const* keys, Matrix scores) {
  constexpr int PANELS = panels_for(ROWS, 2);
  for (int64_t first = 0; first < scores.panels; first += PANELS) {
    // A tile that would pass the end computes the last panel twice.
    const int64_t second = PANELS > 1 && first + 1 < scores.panels;
    Tile<ROWS, PANELS> tile;
    for (int64_t part = 0; part < queries.panels; part++) {
      const int64_t offset = part * PANEL * PANEL;
      const auto look_ahead = [&](int64_t k) __attribute__((always_inline)) {
        UNROLL for (int panel = 0; panel < PANELS; panel++)
          prefetch<2 * PANEL * sizeof(Stored)>(keys[first + panel + LOOK_AHEAD] + offset + k * PANEL);
      };
      tile.add(queries.data + part * ROWS * PANEL, PANEL, keys[first] + offset, PANEL, keys[first + second] - keys[first],
               PANEL, look_ahead);
    }
    tile.for_each([&](Floats sum, int row, int panel, int column) __attribute__((always_inline)) {
      store(scores.data + ((first + panel * second) * ROWS + row) * PANEL + column, sum);
    });
  }
}

// Scores keys that lie token by token.
template <int ROWS, class Stored>
__attribute__((noinline)) void score_latents(Matrix queries, const Stored* const* latents, Matrix scores) {
  constexpr int TOKENS = ACCUMULATORS / TILE_ROWS / (ROWS > TILE_ROWS ? 2 : 1);
  const int64_t dim = queries.panels * PANEL;
  for (int64_t first = 0; first < scores.panels * PANEL; first += TOKENS) {
    const Stored* const* panel = latents + first / PANEL;
    Floats sums[ROWS][TOKENS] = {};
    for (uint64_t d = 0; d < uint64_t(dim); d += LANES) {
      Floats keys[TOKENS];
      UNROLL for (int at = 0; at < TOKENS; at++) keys[at] = load(*panel + (first % PANEL + at) * dim + d);
      prefetch<TOKENS * LANES * sizeof(Stored)>(panel[1] + first % PANEL * dim + TOKENS * d);
      UNROLL for (int row = 0; row < ROWS; row++)
        accumulate(sums[row], load(queries.data + (d / PANEL * ROWS + row) * PANEL + d % PANEL), keys);
    }
    Floats finished[ROWS * TOKENS];  // a loop over `sums` itself would keep them out of registers
    UNROLL for (int at = 0; at < ROWS * TOKENS; at++) finished[at] = sums[at / TOKENS][at % TOKENS];
    float* to = scores.at(0, first);
    for (unsigned at = 0; at < ROWS * TOKENS; at++) to[at / TOKENS * PANEL + at % TOKENS] = sum_of_lanes(finished[at]);
  }
}

// Copies a panel of values with zeros after its first `tokens`, where the cache may hold a stale NaN.
template <class Stored>
const Stored* without_stale_values(const Problem& p, const Stored* panel, int64_t tokens) {
  Stored* copy = reinterpret_cast<Stored*>(thread_buffer<Rows>(PANEL * p.token_size));
  std::memset(copy, 0, PANEL * p.token_size * sizeof(Stored));
  std::memcpy(copy, panel, tokens * p.head_dim * sizeof(Stored));
  if (HAS_SCALES<Stored>) std::memcpy(copy + PANEL * p.head_dim, panel + PANEL * p.head_dim, tokens * sizeof(BFloat16));
  return copy;
}

// Adds the weighted values to `outputs`.
template <int ROWS, class Stored>
__attribute__((noinline)) void weigh_values(Matrix weights, const Stored* const* values, int64_t dim, Matrix outputs) {
  constexpr int PANELS = panels_for(ROWS, 2);
  // A few panels of tokens stay in the first-level cache until all their columns have been read.
  for (int64_t first = 0; first < weights.panels; first += LOOK_AHEAD) {
    for (int64_t part = 0; part < outputs.panels; part += PANELS) {
      const int64_t second = PANELS > 1 && part + 1 < outputs.panels;
      const auto output = [&](int row, int panel) { return outputs.data + ((part + panel * second) * ROWS + row) * PANEL; };
      Tile<ROWS, PANELS> tile;
      tile.for_each([&](Floats& sum, int row, int panel, int column) __attribute__((always_inline)) {
        sum = load(output(row, panel) + column);
      });
      for (int64_t panel = first; panel < std::min(first + LOOK_AHEAD, weights.panels); panel++) {
        const Stored* ahead = values[panel + LOOK_AHEAD] + part * PANEL * PANEL;
        const auto look_ahead = [&](int64_t k) __attribute__((always_inline)) {
          prefetch<2 * PANELS * PANEL * sizeof(Stored)>(ahead + k * PANELS * PANEL);
        };
        tile.add(weights.data + panel * ROWS * PANEL, PANEL, values[panel] + part * PANEL, dim, second * PANEL, PANEL, look_ahead);
      }
      tile.for_each([&](Floats sum, int row, int panel, int column) __attribute__((always_inline)) {
        store(output(row, panel) + column, sum);
      });
    }
  }
}

template <class Stored>
void attend(const Problem& p, Rows rows, int64_t kv_head) {
  const int64_t group = p.heads / p.kv_heads, dim = p.head_dim, last_token = (rows.first + rows.count - 1) / group;
  const int64_t begin = p.first_visible(rows.first / group) / PANEL * PANEL;
  const int64_t length = p.positions[last_token].last_visible + 1 - begin, panels = (length + PANEL - 1) / PANEL;
  const Matrix queries{thread_buffer<Problem>(rows.count * (2 * dim + panels * PANEL)), dim / PANEL, rows.count};
  const Matrix scores{queries.data + queries.size(), panels, rows.count};
  const Matrix outputs{scores.data + scores.size(), (p.rank ? p.rank : dim) / PANEL, rows.count};
  const Stored **keys = list_panels<Stored>(p, last_token, kv_head, begin, panels), **values = keys + panels;

  int64_t tokens[MAX_TILE_ROWS], heads[MAX_TILE_ROWS], own[MAX_TILE_ROWS];
  float slopes[MAX_TILE_ROWS], sinks[MAX_TILE_ROWS], totals[MAX_TILE_ROWS];
  for (int row = 0; row < rows.count; row++) {
    tokens[row] = (rows.first + row) / group, heads[row] = kv_head * group + (rows.first + row) % group;
    own[row] = p.positions[tokens[row]].own - begin;
    slopes[row] = p.alibi_slopes ? p.alibi_slopes[heads[row]] : 0;
    sinks[row] = p.sinks ? p.sinks[heads[row]] : -INFINITY;
    prefetch<STRIP * sizeof(float)>(p.output.at(tokens[row], heads[row]));
  }
  queries.update([&](Floats, int64_t row, int64_t d) { return load(p.query.at(tokens[row], heads[row]) + d) * p.scale; });
  with_rows(rows.count, [&](auto count) {
    (p.rank ? score_latents<count.value, Stored> : score_keys<count.value, Stored>)(queries, keys, scores);
  });
  apply_scales(scores, keys, dim);
  if (p.softcap) soft_cap(scores, p.softcap);
  if (p.alibi_slopes) add_alibi(scores, slopes, own);
  for (int row = 0; row < rows.count; row++) {
    const int64_t first = p.first_visible(tokens[row]) - begin, last = p.positions[tokens[row]].last_visible - begin;
    for (int64_t at = 0; at < first; at++) *scores.at(row, at) = -INFINITY;
    for (int64_t at = last + 1; at < panels * PANEL; at++) *scores.at(row, at) = -INFINITY;
  }
  softmax_weights(scores, sinks, totals);
  if (length % PANEL) values[panels - 1] = without_stale_values(p, values[panels - 1], length % PANEL);
  apply_scales(scores, values, dim);
  std::fill_n(outputs.data, outputs.size(), 0.f);
  with_rows(rows.count, [&](auto count) { weigh_values<count.value>(scores, values, dim, outputs); });
  for (int row = 0; row < rows.count; row++) {
    for (int64_t d = 0; d < outputs.panels * PANEL; d += LANES)
      store(p.output.at(tokens[row], heads[row]) + d, load(outputs.at(row, d)) / totals[row]);
  }
}

template <class Stored>
void run(const Problem& p) {
  const int64_t group = p.heads / p.kv_heads;
  std::vector<Rows> tiles;
  for (int64_t token = 0, next; token < p.tokens; token = next) {
    for (next = token + 1; next < p.tokens && p.continues(next);) next++;
    for (int64_t row = token * group; p.table_starts[token] >= 0 && row < next * group; row += tiles.back().count)
      tiles.push_back({row, next_tile_rows(ATTENTION_TILES, next * group - row)});
  }
  const int64_t count = tiles.size();
#pragma omp for
  for (int64_t token = 0; token < p.tokens; token++) {
    if (p.table_starts[token] >= 0) store_token<Stored>(p, token);
    else std::fill_n(p.output.at(token, 0), p.heads * p.output.head_stride, 0.f);
  }
#pragma omp for schedule(dynamic)
  for (int64_t task = 0; task < count * p.kv_heads; task++) attend<Stored>(p, tiles[task % count], task / count);
}

// Multiplies each head of each token by that head's matrix.
template <class Stored>
void project(const Problem& p, Heads input, int64_t inputs, const void* weight, Heads output, int64_t outputs) {
  const int64_t panels = outputs / PANEL;
#pragma omp for schedule(guided)
  for (int64_t task = 0; task < p.heads * panels; task++) {
    const int64_t head = task / panels;
    const Stored* panel = static_cast<const Stored*>(weight) + task * inputs * PANEL;
    for (int64_t token = 0; token < p.tokens; token += TILE_ROWS)
      with_rows<TILE_ROWS>(std::min<int64_t>(TILE_ROWS, p.tokens - token), [&](auto rows) {
        Tile<rows.value, 1> tile;
        tile.add(input.at(token, head), input.token_stride, panel, PANEL, 0, inputs, [](int64_t) {});
        tile.for_each([&](Floats sum, int row, int, int column) __attribute__((always_inline)) {
          store(output.at(token + row, head) + task % panels * PANEL + column, sum);
        });
      });
  }
}

void run_any(const Problem& p) {
  switch (p.dtype) {
    case FLOAT32: return run<float>(p);
    case BFLOAT16: return run<BFloat16>(p);
    case FLOAT16: return run<Float16>(p);
    case INT8: return run<Int8>(p);
    case FP8_E4M3: return run<E4M3>(p);
    default: return run<E5M2>(p);
  }
}

// Projects the queries down, attends to the latents, and projects the outputs up.
template <class Weight>
void run_absorbed(const Problem& p) {
  float* buffer;
#pragma omp single copyprivate(buffer)
  buffer = thread_buffer<Heads>(p.tokens * p.heads * (p.head_dim + p.rank));
  Problem absorbed = p;
  absorbed.query = {buffer, p.heads * p.head_dim, p.head_dim};
  absorbed.output = {buffer + p.tokens * p.heads * p.head_dim, p.heads * p.rank, p.rank};
#pragma omp for nowait
  for (int64_t token = 0; token < p.tokens; token++)
    for (int64_t head = 0; head < p.heads; head++)
      std::copy_n(p.query.at(token, head) + p.key_dim, p.head_dim - p.rank, absorbed.query.at(token, head) + p.rank);
  project<Weight>(p, p.query, p.key_dim, p.key_weight, absorbed.query, p.rank);
  run_any(absorbed);
  project<Weight>(p, absorbed.output, p.rank, p.value_weight, p.output, p.value_dim);
}

}  // namespace

void attention(const Attention& arguments, int64_t tokens) {
  const int64_t scale_size = arguments.dtype >= INT8 ? sizeof(BFloat16) : 0;
  const Problem problem{arguments, *arguments.metadata, tokens, arguments.head_dim + scale_size};
  if (!problem.rank) run_any(problem);
  else if (problem.weight_dtype == FLOAT32) run_absorbed<float>(problem);
  else if (problem.weight_dtype == BFLOAT16) run_absorbed<BFloat16>(problem);
  else run_absorbed<Float16>(problem);
}
