// The vector type of the processor being compiled for, and the tile that both kernels are made of.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// LANES floats fill a register; a tile keeps up to ACCUMULATORS registers of sums.
#if defined(__AVX512F__)
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 12;
#else
constexpr int LANES = 4, ACCUMULATORS = 24;
#endif

// Packed data is laid out in panels of this many columns, on every processor.
constexpr int PANEL = 16;
constexpr int PANEL_VECTORS = PANEL / LANES;
constexpr int TILE_ROWS = 6;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

template <class To, class From>
INLINE To read_as(const From* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

INLINE Floats splat(float value) { return value - Floats{}; }

// Spelled out, so that no tile is fused while another is not: their bits would differ.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  UNROLL for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

INLINE Floats load(const float* from) { return read_as<Floats>(from); }

INLINE Floats load(const BFloat16* from) {
#if defined(__AVX512F__)
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(read_as<__m256i>(from)), 16);
#elif defined(__AVX2__)
  // One shuffle, where widening and shifting take two steps.
  const __m256i spread = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(from)), spread);
#else
  return (Floats)(__builtin_convertvector(read_as<Shorts>(from), Ints) << 16);
#endif
}

INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read_as<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#else
  Floats values;
  UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = read_as<_Float16>(from + lane);
  return values;
#endif
}

INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

INLINE void narrow(float* to, float value) { *to = value; }

INLINE void narrow(BFloat16* to, float value) {
  uint32_t bits = read_as<uint32_t>(&value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, then even
}

INLINE void narrow(Float16* to, float value) {
#if defined(__F16C__)
  to->bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  _Float16 half = value;
  to->bits = read_as<uint16_t>(&half);
#endif
}

// ROWS x (PANELS * PANEL) sums. Each grows in order of depth whatever the tile's size, so a row's
// result does not depend on the rows beside it.
template <int ROWS, int PANELS>
struct Tile {
  static constexpr int VECTORS = PANELS * PANEL_VECTORS;
  Floats sums[ROWS][VECTORS] = {};

  // sums[row][column] += sum over k of left[row][k] * right[panel of column][k][column]
  template <int PREFETCH_BYTES = 0, class Stored>
  INLINE void add(const float* left, int64_t row_stride, const Stored* right, int64_t depth_stride,
                  int64_t panel_stride, int64_t depth) {
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, right += depth_stride) {
      if constexpr (PREFETCH_BYTES > 0) {
        UNROLL for (int panel = 0; panel < PANELS; panel++)
          __builtin_prefetch(reinterpret_cast<const char*>(right + panel * panel_stride) + PREFETCH_BYTES);
      }
      Floats columns[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++)
        columns[v] = load(right + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * LANES);
      UNROLL for (int row = 0; row < ROWS; row++) {
        Floats factor = splat(left[row * row_stride + k]);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[row][v] = multiply_add(factor, columns[v], sums[row][v]);
      }
    }
  }

  INLINE void write(int row, float* to) const {
    UNROLL for (int v = 0; v < VECTORS; v++) store(to + v * LANES, sums[row][v]);
  }
};

// Few rows take several panels at once, to keep enough independent sums in flight.
constexpr int panels_for(int rows, int most) {
  return most == 1 || rows * most * PANEL_VECTORS <= ACCUMULATORS - (LANES == 8 && rows > 1 ? 2 : 0)
             ? most
             : panels_for(rows, most / 2);
}

// Calls body with `rows`, from 1 to TILE_ROWS, as a compile-time constant.
template <int ROWS = TILE_ROWS, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == ROWS) body(std::integral_constant<int, ROWS>{});
  else if constexpr (ROWS > 1) with_rows<ROWS - 1>(rows, body);
}

// Calls body with a null pointer of the stored type. The codes are those of DTYPE_CODES in native.py.
template <class Body>
INLINE void with_stored_type(int code, Body body) {
  if (code == 0) body(static_cast<float*>(nullptr));
  else if (code == 1) body(static_cast<BFloat16*>(nullptr));
  else body(static_cast<Float16*>(nullptr));
}
