// output = input x weight^T + bias, in float32, on a weight packed as [panel][input][PANEL].
#include <algorithm>

#include "vector.h"

namespace {

constexpr int STRIP_PANELS = 4;  // a thread's unit of work; the packed weight holds whole strips
constexpr int STRIP = STRIP_PANELS * PANEL;
constexpr int64_t BAND_ROWS = 96;  // these stay in cache while the weight streams past
constexpr int PREFETCH_BYTES = 1024;

template <int ROWS, class Stored>
__attribute__((noinline)) void multiply_strip(const float* input, const Stored* strip, const float* bias,
                                              float* output, int64_t inputs, int64_t outputs, int columns) {
  constexpr int PANELS = panels_for(ROWS, STRIP_PANELS);
  float sums[ROWS][STRIP];
  for (int panel = 0; panel < STRIP_PANELS; panel += PANELS) {
    Tile<ROWS, PANELS> tile;
    tile.template add<PREFETCH_BYTES>(input, inputs, strip + panel * inputs * PANEL, PANEL, inputs * PANEL, inputs);
    UNROLL for (int row = 0; row < ROWS; row++) tile.write(row, sums[row] + panel * PANEL);
  }
  for (int row = 0; row < ROWS; row++) {
    if (bias)
      for (int column = 0; column < columns; column++) sums[row][column] += bias[column];
    std::memcpy(output + row * outputs, sums[row], columns * sizeof(float));
  }
}

template <class Stored>
void linear(const float* input, const Stored* weight, const float* bias, float* output, int64_t rows,
            int64_t inputs, int64_t outputs, int threads) {
  const int64_t strips = (outputs + STRIP - 1) / STRIP, bands = (rows + BAND_ROWS - 1) / BAND_ROWS;
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (int64_t task = 0; task < bands * strips; task++) {
    const int64_t first_column = task % strips * STRIP, band = task / strips;
    const int columns = std::min<int64_t>(STRIP, outputs - first_column);
    const int64_t end = std::min(rows, (band + 1) * BAND_ROWS);
    int64_t row = band * BAND_ROWS;
    // Even tiles: 16 rows run faster as 6, 5, 5 than as 6, 6, 4.
    for (int64_t tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS; tiles > 0; tiles--) {
      const int count = (end - row + tiles - 1) / tiles;
      with_rows(count, [&](auto constant) {
        multiply_strip<constant.value>(input + row * inputs, weight + first_column * inputs,
                                       bias ? bias + first_column : nullptr,
                                       output + row * outputs + first_column, inputs, outputs, columns);
      });
      row += count;
    }
  }
}

}  // namespace

extern "C" void tgi_linear(const float* input, const void* weight, const float* bias, float* output,
                           int64_t rows, int64_t inputs, int64_t outputs, int64_t dtype, int64_t threads) {
  with_stored_type(dtype, [&](auto* type) {
    linear(input, static_cast<const std::remove_pointer_t<decltype(type)>*>(weight), bias, output, rows, inputs,
           outputs, threads);
  });
}
