// Computes output = input x weight^T x scales + bias, for a weight packed as [panel][input][PANEL].
// An int8 weight is packed in pairs of inputs. Each input row is then quantized to int16 with its own scale,
// and the products are summed exactly in int32.
// The grouped form gives each row the weight of its own expert, and the same bits as that expert alone would.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels.h"
#include "vector.h"

namespace {

constexpr int STRIP_PANELS = 4;  // a thread's unit of work; the packed weight holds whole strips
constexpr int STRIP = STRIP_PANELS * PANEL;
constexpr int64_t BAND_ROWS = 48;  // these input rows stay in cache while the weight is streamed
constexpr int PREFETCH_BYTES = 2048;

template <class Value>
struct Rows {
  const Value* data;
  int64_t stride, depth;
  float* const* outputs = nullptr;  // where each row's result goes, if not to the same row of the output
};

// Quantizes a row to int16, and stores its scale after it.
void quantize_row(const float* row, int64_t size, int32_t* pairs, int64_t depth) {
  Floats maxima = {}, sums = {};
  const auto accumulate = [&](Floats values) {
    const Floats magnitudes = (Floats)((Ints)values & 0x7fffffff);
    maxima = magnitudes > maxima ? magnitudes : maxima;
    sums += magnitudes;
  };
  const int64_t whole = size / LANES * LANES;
  Floats tail = {};
  std::memcpy(&tail, row + whole, (size - whole) * sizeof(float));
  for (int64_t at = 0; at < whole; at += LANES) accumulate(load(row + at));
  accumulate(tail);
  // The first bound keeps any sum of products within int32. A NaN in the row propagates to the scale.
  const float scale = std::max(std::max(sum_of_lanes(sums) / (1.6e7f - size), max_of_lanes(maxima) / 32766), 1e-30f);
  const auto write = [&](int64_t at, Floats values) {
    const Shorts codes = __builtin_convertvector((Ints)(values * (1 / scale) + ROUNDER), Shorts);
    std::memcpy(pairs + at / 2, &codes, sizeof codes);
  };
  for (int64_t at = 0; at < whole; at += LANES) write(at, load(row + at));
  write(whole, tail);
  std::memcpy(pairs + depth, &scale, sizeof scale);
}

template <int ROWS, class Value, class Stored>
__attribute__((noinline)) void multiply_strip(const Linear& p, const Rows<Value>& rows, int64_t first_row, int64_t first_column) {
  constexpr int PANELS = panels_for(ROWS, STRIP_PANELS);
  const Value* input = rows.data + first_row * rows.stride;
  const Stored* strip = static_cast<const Stored*>(p.panels) + first_column * rows.depth;
  float sums[ROWS][STRIP];
  for (int panel = 0; panel < STRIP_PANELS; panel += PANELS) {
    Tile<ROWS, PANELS, Value> tile;
    // A single row is limited by memory bandwidth, and the hardware prefetcher then does best alone.
    tile.template add<ROWS == 1 ? 0 : PREFETCH_BYTES>(input, rows.stride, strip + panel * rows.depth * PANEL, PANEL, rows.depth * PANEL, rows.depth);
    UNROLL for (int row = 0; row < ROWS; row++) tile.write(row, sums[row] + panel * PANEL);
  }
  const int columns = std::min<int64_t>(STRIP, p.outputs - first_column);
  for (int row = 0; row < ROWS; row++) {
    for (int at = 0; at < STRIP; at += LANES) {
      Floats values = load(sums[row] + at);
      if (p.scales) values *= load(p.scales + first_column + at);
      if constexpr (std::is_same_v<Stored, Int8Pair>) values *= read_as<float>(input + row * rows.stride + rows.depth);
      store(sums[row] + at, p.bias ? values + load(p.bias + first_column + at) : values);
    }
    float* output = rows.outputs ? rows.outputs[first_row + row] : p.output + (first_row + row) * p.output_stride;
    std::memcpy(output + first_column, sums[row], columns * sizeof(float));
  }
}

template <class Stored, class Value>
void multiply_band(const Linear& p, const Rows<Value>& rows, int64_t row, int64_t end, int64_t strip) {
  // Balance the tiles: 16 rows run faster as 6, 5, 5 than as 6, 6, 4.
  for (int64_t tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS; tiles > 0; tiles--) {
    const int size = (end - row + tiles - 1) / tiles;
    with_rows(size, [&](auto constant) { multiply_strip<constant.value, Value, Stored>(p, rows, row, strip * STRIP); });
    row += size;
  }
}

template <class Stored, class Value>
void multiply(const Linear& p, Rows<Value> rows, int64_t count) {
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, bands = (count + BAND_ROWS - 1) / BAND_ROWS;
#pragma omp for schedule(guided)
  for (int64_t task = 0; task < bands * strips; task++) {
    const int64_t row = task / strips * BAND_ROWS;
    multiply_band<Stored>(p, rows, row, std::min(count, row + BAND_ROWS), task % strips);
  }
}

// A choice is token * top_k + its rank among the token's experts.
struct SortedChoices {
  struct Band { int64_t expert, first, count; };  // a range of `choices` that one expert takes
  std::vector<int64_t> choices, ends;
  std::vector<Band> bands;

  // A counting sort. Ids that name no expert come last, as the expert `p.experts`.
  void sort(const GroupedLinear& p, int64_t tokens) {
    const auto for_each_choice = [&](auto visit) {
      for (int64_t token = 0; token < tokens; token++) {
        for (int64_t rank = 0; rank < p.top_k; rank++) {
          const float id = p.expert_ids[token * p.ids_stride + rank];
          visit(token * p.top_k + rank, id >= 0 && id < p.experts ? int64_t(id) : p.experts);
        }
      }
    };
    ends.assign(p.experts + 2, 0);
    choices.resize(tokens * p.top_k);
    for_each_choice([&](int64_t, int64_t expert) { ends[expert + 1]++; });
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for_each_choice([&](int64_t choice, int64_t expert) { choices[ends[expert]++] = choice; });
    bands.clear();
    for (int64_t expert = 0, first = 0; expert <= p.experts; expert++) {
      for (int64_t left = (ends[expert] - first + BAND_ROWS - 1) / BAND_ROWS; left > 0; left--) {
        bands.push_back({expert, first, (ends[expert] - first + left - 1) / left});
        first += bands.back().count;
      }
    }
  }
};

template <class Stored, class Value>
void multiply_grouped(const GroupedLinear& p, int64_t tokens) {
  // Each thread sorts and gathers for itself, which costs less than waiting for one that does it for all.
  static thread_local SortedChoices sorted;
  sorted.sort(p, tokens);
  constexpr bool IS_INT8 = std::is_same_v<Stored, Int8Pair>;
  const int64_t depth = IS_INT8 ? (p.inputs + 1) / 2 : p.inputs, stride = depth + PANEL;
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, tasks = sorted.bands.size() * strips;
  Value* gathered = reinterpret_cast<Value*>(thread_buffer<Rows<Value>>(BAND_ROWS * stride));
  float* outputs[BAND_ROWS];
  int64_t gathered_band = -1;
#pragma omp for schedule(guided)
  for (int64_t task = 0; task < tasks; task++) {
    const auto [expert, first, count] = sorted.bands[task / strips];
    for (int64_t row = 0; row < count && gathered_band != task / strips; row++) {
      const int64_t token = sorted.choices[first + row] / p.top_k, rank = sorted.choices[first + row] % p.top_k;
      const float* input = p.input + token * p.input_stride + rank * p.choice_stride;
      outputs[row] = p.output + token * p.output_stride + rank * p.outputs;
      if (expert == p.experts) continue;
      if constexpr (IS_INT8) quantize_row(input, p.inputs, gathered + row * stride, depth);
      else std::memcpy(gathered + row * stride, input, depth * sizeof(float));
    }
    gathered_band = task / strips;
    if (expert < p.experts) {
      Linear layer{};
      layer.panels = p.weights[expert].panels, layer.scales = p.weights[expert].scales;
      layer.bias = p.weights[expert].bias, layer.outputs = p.outputs;
      multiply_band<Stored>(layer, Rows<Value>{gathered, stride, depth, outputs}, 0, count, task % strips);
    } else if (task % strips == 0) {
      for (int64_t row = 0; row < count; row++) std::fill_n(outputs[row], p.outputs, 0.f);
    }
  }
}

}  // namespace

void linear(const Linear& p, int64_t tokens) {
  const Rows<float> rows{p.input, p.input_stride, p.inputs};
  if (p.dtype == FLOAT32) return multiply<float>(p, rows, tokens);
  if (p.dtype == FLOAT16) return multiply<Float16>(p, rows, tokens);
  const int64_t depth = (p.inputs + 1) / 2, stride = depth + PANEL;
  int32_t* pairs = static_cast<int32_t*>(p.workspace);
#pragma omp for schedule(guided)
  for (int64_t token = 0; token < tokens; token++)
    quantize_row(p.input + token * p.input_stride, p.inputs, pairs + token * stride, depth);
  multiply<Int8Pair>(p, Rows<int32_t>{pairs, stride, depth}, tokens);
}

void grouped_linear(const GroupedLinear& p, int64_t tokens) {
  if (p.dtype == FLOAT32) return multiply_grouped<float, float>(p, tokens);
  if (p.dtype == FLOAT16) return multiply_grouped<Float16, float>(p, tokens);
  multiply_grouped<Int8Pair, int32_t>(p, tokens);
}
