// Computes output = input x weight^T x scales + bias, for a weight packed as [panel][input][PANEL].
// An int8 weight is packed in pairs of inputs. Each input row is then quantized to int16 with its own scale,
// and the products are summed exactly in int32.
// A weight with scales for groups of inputs is multiplied in quantized.cpp.
// The grouped form gives each row the weight of its own expert, and the same bits as that expert alone would.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tasks.h"
#include "tile.h"

namespace {

constexpr int64_t BAND_ROWS = 48;  // these input rows stay in cache while the weight is streamed
constexpr int PREFETCH_BYTES = 2048;

template <class Value>
struct Rows {
  const Value* data;
  int64_t stride, depth;
  float* const* outputs = nullptr;  // where each row's result goes, if not to the same row of the output
};

// What a tile prefetches of each panel, from `distance` bytes ahead on.
struct Prefetches {
  int64_t distance, sixteenths;
};

// Quantizes a row to int16, and stores its scale after it.
void quantize_row(const float* row, int64_t size, int32_t* pairs, int64_t depth) {
  Floats maxima = {}, sums = {};
  const auto accumulate = [&](Floats values) {
    const Floats magnitudes = (Floats)((Ints)values & 0x7fffffff);
    maxima = larger(magnitudes, maxima);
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
__attribute__((noinline)) void multiply_strip(const Linear& p, const Rows<Value>& rows, int64_t first_row,
                                              int64_t first_column, Prefetches prefetches) {
  constexpr int PANELS = panels_for(ROWS, STRIP_PANELS), STEP_BYTES = 2 * PANEL * sizeof(Stored);
  const Value* input = rows.data + first_row * rows.stride;
  const int64_t panel_size = rows.depth * PANEL, columns = std::min<int64_t>(STRIP, p.outputs - first_column);
  const float *scales = static_cast<const float*>(p.weights.scales), *bias = p.weights.bias;
  const auto output = [&](int row) {
    return (rows.outputs ? rows.outputs[first_row + row] : p.output + (first_row + row) * p.output_stride) + first_column;
  };
  for (int row = 0; row < ROWS; row++) prefetch<STRIP * sizeof(float)>(output(row));
  alignas(64) float sums[ROWS][STRIP];
  for (int first = 0; first < STRIP_PANELS; first += PANELS) {
    const Stored* panels = static_cast<const Stored*>(p.weights.panels) + first_column * rows.depth + first * panel_size;
    Tile<ROWS, PANELS, Value> tile;
    const char* ahead = reinterpret_cast<const char*>(panels) + prefetches.distance;
    tile.add(input, rows.stride, panels, PANEL, panel_size, rows.depth, [&](int64_t) __attribute__((always_inline)) {
      // A single row is limited by memory bandwidth, and the hardware prefetcher then does best alone.
      if constexpr (ROWS > 1) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) prefetch<STEP_BYTES>(ahead, panel * panel_size * sizeof(Stored));
        ahead += STEP_BYTES / 16 * prefetches.sixteenths;
      }
    });
    tile.for_each([&](auto sum, int row, int panel, int column) __attribute__((always_inline)) {
      store(sums[row] + (first + panel) * PANEL + column, __builtin_convertvector(sum, Floats));
    });
  }
  for (int row = 0; row < ROWS; row++) {
    float* to = columns == STRIP ? output(row) : sums[row];
    for (int at = 0; at < STRIP; at += LANES) {
      Floats values = load(sums[row] + at);
      if (scales) values *= load(scales + first_column + at);
      if constexpr (std::is_same_v<Stored, Int8Pair>) values *= read_as<float>(input + row * rows.stride + rows.depth);
      store(to + at, bias ? values + load(bias + first_column + at) : values);
    }
    if (columns < STRIP) std::memcpy(output(row), to, columns * sizeof(float));
  }
}

template <class Stored, class Value>
void multiply_band(const Linear& p, const Rows<Value>& rows, int64_t first, int64_t end, int64_t strip) {
  constexpr TiledKernel KERNEL = std::is_same_v<Value, float> ? FLOAT_TILES : INT8_TILES;
  const int64_t count = end - first, panel_bytes = PANEL * rows.depth * sizeof(Stored);
  for (int64_t row = first, size; row < end; row += size) {
    size = next_tile_rows(KERNEL, end - row);
    // Several tiles share the prefetching of the next strip, so that memory is read during all of them.
    const int64_t distance = STRIP_PANELS * panel_bytes + panel_bytes * (row - first) / count;
    const Prefetches prefetches{size == count ? PREFETCH_BYTES : distance, (16 * size + count - 1) / count};
    with_rows(size, [&](auto constant) { multiply_strip<constant.value, Value, Stored>(p, rows, row, strip * STRIP, prefetches); });
  }
}

template <class Stored, class Value>
void multiply(const Linear& p, Rows<Value> rows, int64_t count) {
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, bands = (count + BAND_ROWS - 1) / BAND_ROWS;
  for_each_task(bands * strips, [&](int64_t task) {
    const int64_t row = task / strips * BAND_ROWS;
    multiply_band<Stored>(p, rows, row, std::min(count, row + BAND_ROWS), task % strips);
  });
}

// A choice is token * top_k + its rank among the token's experts.
struct SortedChoices {
  struct Range { int64_t expert, first, count; };  // a range of `choices` that one expert takes
  std::vector<int64_t> choices, ends;
  std::vector<Range> bands;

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

// The rows that a thread has gathered for one weight, in the form that its kernel takes.
struct Band {
  Linear layer;
  int64_t stride;
  float *data, *outputs[BAND_ROWS];

  void start(const Weights& weights, int64_t inputs, int64_t width, int64_t dtype) {
    layer = {.weights = weights, .inputs = inputs, .outputs = width, .dtype = dtype};
    stride = weights.groups ? prepared_size(weights) : depth() + PANEL;
    data = thread_buffer<Band>(BAND_ROWS * stride);
  }
  int64_t depth() const { return layer.dtype == INT8 ? (layer.inputs + 1) / 2 : layer.inputs; }
  void gather(int64_t row, const float* input) {
    float* to = data + row * stride;
    if (layer.weights.groups) prepare_row(layer.weights, input, to);
    else if (layer.dtype == INT8) quantize_row(input, layer.inputs, reinterpret_cast<int32_t*>(to), depth());
    else std::memcpy(to, input, layer.inputs * sizeof(float));
  }
  void multiply(int64_t count, int64_t strip) const {
    const Rows<float> rows{data, stride, depth(), outputs};
    if (layer.weights.groups)
      multiply_by_groups(layer.weights, layer.dtype, data, count, outputs, strip, std::min<int64_t>(STRIP, layer.outputs - strip * STRIP));
    else if (layer.dtype == FLOAT32) multiply_band<float>(layer, rows, 0, count, strip);
    else if (layer.dtype == FLOAT16) multiply_band<Float16>(layer, rows, 0, count, strip);
    else multiply_band<Int8Pair>(layer, Rows<int32_t>{reinterpret_cast<const int32_t*>(data), stride, depth(), outputs}, 0, count, strip);
  }
};

// Each thread prepares a band's rows for itself, which costs less than waiting for one that does it for all.
void multiply_prepared(const Linear& p, int64_t tokens) {
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, bands = (tokens + BAND_ROWS - 1) / BAND_ROWS;
  Band band;
  band.start(p.weights, p.inputs, p.outputs, p.dtype);
  int64_t gathered = -1;
  for_each_task(bands * strips, [&](int64_t task) {
    const int64_t first = task / strips * BAND_ROWS, count = std::min(BAND_ROWS, tokens - first);
    for (int64_t row = 0; row < count && gathered != first; row++) {
      band.gather(row, p.input + (first + row) * p.input_stride);
      band.outputs[row] = p.output + (first + row) * p.output_stride;
    }
    gathered = first;
    band.multiply(count, task % strips);
  });
}

}  // namespace

void linear(const Linear& p, int64_t tokens) {
  if (p.weights.groups) return multiply_prepared(p, tokens);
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
  // Each thread also sorts for itself.
  static thread_local SortedChoices sorted;
  sorted.sort(p, tokens);
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, tasks = sorted.bands.size() * strips;
  Band band;
  int64_t gathered = -1;
  for_each_task(tasks, [&](int64_t task) {
    const auto [expert, first, count] = sorted.bands[task / strips];
    if (gathered != first && expert < p.experts) band.start(p.weights[expert], p.inputs, p.outputs, p.dtype);
    for (int64_t row = 0; row < count && gathered != first; row++) {
      const int64_t token = sorted.choices[first + row] / p.top_k, rank = sorted.choices[first + row] % p.top_k;
      band.outputs[row] = p.output + token * p.output_stride + rank * p.outputs;
      if (expert < p.experts) band.gather(row, p.input + token * p.input_stride + rank * p.choice_stride);
    }
    gathered = first;
    if (expert < p.experts) {
      band.multiply(count, task % strips);
    } else if (task % strips == 0) {
      for (int64_t row = 0; row < count; row++) std::fill_n(band.outputs[row], p.outputs, 0.f);
    }
  });
}
