// Computes output = input x weight^T x scales + bias, for a weight packed as [panel][input][PANEL].
// An int8 weight is packed in pairs of inputs. Each input row is then quantized to int16 with its own scale,
// and the products are summed exactly in int32.
#include <algorithm>
#include <cmath>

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
__attribute__((noinline)) void multiply_strip(const Linear& p, Rows<Value> rows, int64_t first_row, int64_t first_column) {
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
    std::memcpy(p.output + (first_row + row) * p.output_stride + first_column, sums[row], columns * sizeof(float));
  }
}

template <class Stored, class Value>
void multiply(const Linear& p, Rows<Value> rows, int64_t count) {
  const int64_t strips = (p.outputs + STRIP - 1) / STRIP, bands = (count + BAND_ROWS - 1) / BAND_ROWS;
#pragma omp for schedule(guided)
  for (int64_t task = 0; task < bands * strips; task++) {
    const int64_t band = task / strips, end = std::min(count, (band + 1) * BAND_ROWS);
    int64_t row = band * BAND_ROWS;
    // Balance the tiles: 16 rows run faster as 6, 5, 5 than as 6, 6, 4.
    for (int64_t tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS; tiles > 0; tiles--) {
      const int size = (end - row + tiles - 1) / tiles;
      with_rows(size, [&](auto constant) {
        multiply_strip<constant.value, Value, Stored>(p, rows, row, task % strips * STRIP);
      });
      row += size;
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
