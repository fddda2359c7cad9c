// Computes output = input x weight^T x scales + bias, for a weight packed as [panel][input][PANEL].
// An int8 weight is packed in pairs of inputs. Each input row is then quantized to int16 with its own scale,
// and the products are summed exactly in int32.
// A bfloat16 weight is packed in pairs too. The inputs are then rounded to bfloat16, and the sums are float32.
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
  float* const* outputs;  // where each row's result goes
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

void round_row(const float* row, int64_t size, void* pairs) {
  const auto write = [&](int64_t at, Floats values) {
    using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
    const Bits bits = (Bits)values, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Shorts rounded = __builtin_convertvector(values != values ? 0x7fc0 : nearest, Shorts);
    std::memcpy(static_cast<BFloat16*>(pairs) + at, &rounded, sizeof rounded);
  };
  const int64_t whole = size / LANES * LANES;
  Floats tail = {};
  std::memcpy(&tail, row + whole, (size - whole) * sizeof(float));
  for (int64_t at = 0; at < whole; at += LANES) write(at, load(row + at));
  write(whole, tail);
}

template <int ROWS, class Value, class Stored>
__attribute__((noinline)) void multiply_strip(const Linear& p, const Rows<Value>& rows, int64_t first_row,
                                              int64_t first_column, Prefetches prefetches) {
  constexpr int PANELS = panels_for(ROWS, STRIP_PANELS), STEP_BYTES = 2 * PANEL * sizeof(Stored);
  const Value* input = rows.data + first_row * rows.stride;
  const int64_t panel_size = rows.depth * PANEL, columns = std::min<int64_t>(STRIP, p.outputs - first_column);
  const float *scales = static_cast<const float*>(p.weights.scales), *bias = p.weights.bias;
  const auto output = [&](int row) { return rows.outputs[first_row + row] + first_column; };
  for (int row = 0; row < ROWS; row++) prefetch<STRIP * sizeof(float)>(output(row));
  alignas(64) float sums[ROWS][STRIP];
  for (int first = 0; first < STRIP_PANELS; first += PANELS) {
    const Stored* panels = static_cast<const Stored*>(p.weights.panels) + first_column * rows.depth + first * panel_size;
    Tile<ROWS, PANELS, Value, std::conditional_t<std::is_same_v<Stored, Int8Pair>, int32_t, float>> tile;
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
void multiply_band(const Linear& p, const Rows<Value>& rows, int64_t count, int64_t strip) {
  constexpr TiledKernel KERNEL = std::is_same_v<Stored, Int8Pair> ? INT8_TILES : FLOAT_TILES;
  const int64_t panel_bytes = PANEL * rows.depth * sizeof(Stored);
  for (int64_t row = 0, size; row < count; row += size) {
    size = next_tile_rows(KERNEL, count - row);
    // Several tiles share the prefetching of the next strip, so that memory is read during all of them.
    const int64_t distance = STRIP_PANELS * panel_bytes + panel_bytes * row / count;
    const Prefetches prefetches{size == count ? PREFETCH_BYTES : distance, (16 * size + count - 1) / count};
    with_rows(size, [&](auto constant) { multiply_strip<constant.value, Value, Stored>(p, rows, row, strip * STRIP, prefetches); });
  }
}

bool takes_pairs(const Linear& p) { return p.dtype == INT8 || p.dtype == BFLOAT16; }
int64_t depth_of(const Linear& p) { return takes_pairs(p) ? (p.inputs + 1) / 2 : p.inputs; }

// Writes an input row in the form that the weight takes.
void prepare(const Linear& p, const float* input, float* to) {
  if (p.weights.groups) prepare_row(p.weights, input, to);
  else if (p.dtype == INT8) quantize_row(input, p.inputs, reinterpret_cast<int32_t*>(to), depth_of(p));
  else if (p.dtype == BFLOAT16) round_row(input, p.inputs, to);
  else std::memcpy(to, input, p.inputs * sizeof(float));
}

// Multiplies up to BAND_ROWS rows, which are in that form, by one strip of the weight.
void multiply(const Linear& p, const float* data, int64_t stride, int64_t count, float* const* outputs, int64_t strip) {
  const Rows<float> rows{data, stride, depth_of(p), outputs};
  const Rows<int32_t> pairs{reinterpret_cast<const int32_t*>(data), stride, rows.depth, outputs};
  if (p.weights.groups)
    multiply_by_groups(p.weights, p.dtype, data, count, outputs, strip, std::min<int64_t>(STRIP, p.outputs - strip * STRIP));
  else if (p.dtype == FLOAT32) multiply_band<float>(p, rows, count, strip);
  else if (p.dtype == FLOAT16) multiply_band<Float16>(p, rows, count, strip);
#if defined(__AVX512BF16__)
  else if (p.dtype == BFLOAT16) multiply_band<BFloat16Pair>(p, pairs, count, strip);
#endif
  else multiply_band<Int8Pair>(p, pairs, count, strip);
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

}  // namespace

// Intel's cores are reported to take longer over a product of bfloat16 pairs than over two in float32.
extern "C" int tgi_has_fast_bfloat16() {
#if defined(__AVX512BF16__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

extern "C" int tgi_has_vnni() {
#if defined(VNNI)
  return true;
#else
  return false;
#endif
}

int64_t prepared_stride(const Linear& p) {
  return p.weights.groups ? prepared_size(p.weights) : takes_pairs(p) ? odd_cache_lines(depth_of(p) + PANEL) : 0;
}

void prepare_input(const Linear& p, int64_t token) {
  if (const int64_t stride = prepared_stride(p)) prepare(p, p.input + token * p.input_stride, p.workspace + token * stride);
}

void linear(const Linear& p, int64_t tokens, bool is_prepared) {
  const int64_t prepared = prepared_stride(p), stride = prepared ? prepared : p.input_stride;
  if (prepared && !is_prepared) {
#pragma omp for schedule(guided)
    for (int64_t token = 0; token < tokens; token++) prepare_input(p, token);
  }
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, bands = (tokens + BAND_ROWS - 1) / BAND_ROWS;
  for_each_task(bands * strips, [&](int64_t task) {
    const int64_t first = task / strips * BAND_ROWS, count = std::min(BAND_ROWS, tokens - first);
    float* outputs[BAND_ROWS];
    for (int64_t row = 0; row < count; row++) outputs[row] = p.output + (first + row) * p.output_stride;
    multiply(p, (prepared ? p.workspace : p.input) + first * stride, stride, count, outputs, task % strips);
  });
}

void grouped_linear(const GroupedLinear& p, int64_t tokens) {
  // Each thread sorts and prepares rows for itself, which costs less than waiting for one that does it for all.
  static thread_local SortedChoices sorted;
  sorted.sort(p, tokens);
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, tasks = sorted.bands.size() * strips;
  Linear layer{.inputs = p.inputs, .outputs = p.outputs, .dtype = p.dtype};
  float *rows = nullptr, *outputs[BAND_ROWS];
  int64_t gathered = -1, stride = 0;
  for_each_task(tasks, [&](int64_t task) {
    const auto [expert, first, count] = sorted.bands[task / strips];
    if (gathered != first && expert < p.experts) {
      layer.weights = p.weights[expert];
      stride = prepared_stride(layer) ? prepared_stride(layer) : odd_cache_lines(p.inputs);
      rows = thread_buffer<SortedChoices>(BAND_ROWS * stride);
    }
    for (int64_t row = 0; row < count && gathered != first; row++) {
      const int64_t token = sorted.choices[first + row] / p.top_k, rank = sorted.choices[first + row] % p.top_k;
      outputs[row] = p.output + token * p.output_stride + rank * p.outputs;
      if (expert < p.experts) prepare(layer, p.input + token * p.input_stride + rank * p.choice_stride, rows + row * stride);
    }
    gathered = first;
    if (expert < p.experts) {
      multiply(layer, rows, stride, count, outputs, task % strips);
    } else if (task % strips == 0) {
      for (int64_t row = 0; row < count; row++) std::fill_n(outputs[row], p.outputs, 0.f);
    }
  });
}
