// The register tile that the kernels build on.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "tile_rows.h"
#include "vector.h"

// Calls body with a tile's rows as a compile-time constant.
template <int ROWS = MAX_TILE_ROWS, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == ROWS) body(std::integral_constant<int, ROWS>{});
  else if constexpr (ROWS > 1) with_rows<(ROWS > TILE_ROWS ? std::max(ROWS - 4, TILE_ROWS) : ROWS - 1)>(rows, body);
}

// Returns the panels per tile. A tile with few rows takes several, to keep enough independent sums in flight.
constexpr int panels_for(int rows, int max_panels) {
  return max_panels == 1 || rows * max_panels * PANEL_VECTORS <= ACCUMULATORS - (LANES == 8 && rows > 1 ? 2 : 0)
             ? max_panels
             : panels_for(rows, max_panels / 2);
}

// Rounds a row's 32-bit words up to an odd number of cache lines, which keeps a tile's rows in different cache sets.
constexpr int64_t odd_cache_lines(int64_t words) { return (words + 15) / 16 * 16 | 16; }

// A tile prefetches weights from `distance` bytes ahead on, at so many sixteenths of the rate at which it reads.
struct Prefetches {
  int64_t distance, sixteenths;
};

// Prefetches the cache lines of a run of BYTES.
template <int BYTES>
INLINE void prefetch(const void* from, int64_t offset = 0) {
  UNROLL for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(static_cast<const char*>(from) + offset + at);
}

// Points into a tile's rows of 32-bit words. x86 can address three rows with one register and the stride, but the compiler
// would otherwise keep an offset for each row and column, in memory.
template <int ROWS>
class RowPointers {
  const char* bases[(ROWS + 2) / 3];
  int64_t stride;

 public:
  INLINE RowPointers(const void* first, int64_t row_stride) : stride(row_stride * sizeof(float)) {
    UNROLL for (int row = 0; row < ROWS; row += 3) bases[row / 3] = static_cast<const char*>(first) + row * stride;
  }
  INLINE const float* operator[](int row) const { return reinterpret_cast<const float*>(bases[row / 3] + row % 3 * stride); }
  INLINE void advance(int columns) {
    UNROLL for (const char*& base : bases) {
      base += columns * sizeof(float);
      if (!__builtin_constant_p(stride)) asm("" : "+r"(base), "+r"(stride));
    }
  }
};

// A tile of ROWS x (PANELS * PANEL) accumulators. Each sums in order of depth for any tile size, so a
// row's result depends neither on the other rows in the batch nor on the tile.
template <int ROWS, int PANELS, class Value = float, class Sum = Value>
struct Tile {
  static constexpr int VECTORS = PANELS * PANEL_VECTORS;
  using Vector = decltype(splat(Value{}));
  decltype(splat(Sum{})) sums[ROWS][VECTORS] = {};

  // sums[row][column] += sum over k of left[row][k] * right[panel of column][k][column]
  // `look_ahead` is called with every second k, so that its prefetches are spread among the products.
  template <class Stored, class LookAhead>
  INLINE void add(const Value* left, int64_t row_stride, const Stored* right, int64_t depth_stride,
                  int64_t panel_stride, int64_t depth, LookAhead look_ahead) {
    // The compiler can keep a local copy in registers, because no load can alias it.
    Tile local = *this;
    RowPointers<ROWS> rows(left, row_stride);
    const auto add_depth = [&](int64_t k, int column) __attribute__((always_inline)) {
      Vector columns[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) {
        columns[v] = load(right + k * depth_stride + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * LANES);
        if constexpr (ROWS > 1 && sizeof(Stored) == sizeof(Value)) keep_in_register(columns[v]);
      }
      UNROLL for (int row = 0; row < ROWS; row++) accumulate(local.sums[row], splat(read_as<Value>(rows[row] + column)), columns);
    };
    for (int64_t k = 0; k < depth - 1; k += 2) {
      look_ahead(k);
      add_depth(k, 0);
      add_depth(k + 1, 1);
      rows.advance(2);
    }
    if (depth & 1) add_depth(depth - 1, 0);
    *this = local;
  }

  // Calls visit with each accumulator, its row, its panel and its first column in that panel.
  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int v = 0; v < VECTORS; v++) visit(sums[row][v], row, v / PANEL_VECTORS, v % PANEL_VECTORS * LANES);
    }
  }
};
