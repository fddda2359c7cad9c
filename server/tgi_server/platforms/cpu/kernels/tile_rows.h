// How rows are cut into tiles. No result depends on it, so tiles.py chooses by timing.
#pragma once

#include <algorithm>
#include <cstdint>

// A tile has from 1 to TILE_ROWS rows or, with AVX-512's 32 registers, 8 or 12. A taller tile converts each
// weight for more rows, and a shorter one is wider and loads fewer inputs. TILE_LIMITS are the candidates.
#if defined(__AVX512BW__)
constexpr int TILE_ROWS = 6, MAX_TILE_ROWS = 12, TILE_LIMITS[] = {6, 8, 12};
#elif defined(__AVX2__) || !defined(__x86_64__)
constexpr int TILE_ROWS = 6, MAX_TILE_ROWS = 6, TILE_LIMITS[] = {6, 5, 4};
#else
constexpr int TILE_ROWS = 3, MAX_TILE_ROWS = 3, TILE_LIMITS[] = {3, 2};
#endif

enum TiledKernel { FLOAT_TILES, INT8_TILES, GROUP_TILES, ATTENTION_TILES };  // as in tiles.py
extern int32_t tile_limits[];  // by kernel

// Returns the rows of the next tile. Tiles are balanced, since 16 rows run faster as 6, 5, 5 than as 6, 6, 4.
inline int next_tile_rows(TiledKernel kernel, int64_t rows_left) {
  int limit = tile_limits[kernel];
  for (; limit > TILE_ROWS; limit = std::max(limit - 4, TILE_ROWS))
    if (rows_left == limit || rows_left >= limit + 4) return limit;
  const int64_t tiles = (rows_left + limit - 1) / limit;
  return (rows_left + tiles - 1) / tiles;
}
