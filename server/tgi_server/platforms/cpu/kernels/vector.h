// SIMD types and operations for the target processor, and the register tile that the kernels build on.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>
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
constexpr int STRIP_PANELS = 4;  // a thread's unit of work; a packed weight holds whole strips
constexpr int STRIP = STRIP_PANELS * PANEL;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
struct Int8Pair { int8_t first, second; };
// `load` gives an 8-bit code's value divided by its type's UNIT, which the caller folds into the scale.
struct Int8 { int8_t bits; static constexpr float LARGEST = 127, UNIT = 1; };
struct E4M3 { int8_t bits; static constexpr float LARGEST = 448, UNIT = 256; };
struct E5M2 { int8_t bits; static constexpr float LARGEST = 57344, UNIT = 1; };

// Adding this to a float leaves the nearest integer in the low bits.
constexpr float ROUNDER = 1.5f * (1 << 23);

template <class To, class From>
INLINE To read_as(const From* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

INLINE Floats splat(float value) { return value - Floats{}; }

// The FMA is explicit, because results would differ in their bits if the compiler fused only some tiles.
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

INLINE Ints splat(int32_t value) { return value - Ints{}; }

// Each lane of `a` and `b` is a pair of int16.
INLINE Ints multiply_add(Ints a, Ints b, Ints c) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
  return c + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  // Without this barrier, the compiler regroups the additions and runs out of registers.
  c += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(c));
  return c;
#else
  return c + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

INLINE Ints load(const Int8Pair* from) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_cvtepi8_epi16(read_as<__m256i>(from));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Ints)_mm256_cvtepi8_epi16(read_as<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * LANES)));
  using Widened = int16_t __attribute__((vector_size(4 * LANES)));
  return (Ints)__builtin_convertvector(read_as<Bytes>(from), Widened);
#endif
}

INLINE Floats load(const float* from) { return read_as<Floats>(from); }

INLINE Floats load(const BFloat16* from) {
#if defined(__AVX512F__)
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(read_as<__m256i>(from)), 16);
#elif defined(__AVX2__)
  // One shuffle replaces a zero-extension and a shift.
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

INLINE Ints widen(const void* bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(read_as<__m128i>(static_cast<const char*>(bytes)));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
  using Bytes = int8_t __attribute__((vector_size(LANES)));
  return __builtin_convertvector(read_as<Bytes>(static_cast<const char*>(bytes)), Ints);
#endif
}

INLINE Shorts widen_to_shorts(const void* bytes) {
#if defined(__AVX512F__)
  return (Shorts)_mm256_cvtepi8_epi16(read_as<__m128i>(static_cast<const char*>(bytes)));
#elif defined(__AVX2__)
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
  return __builtin_convertvector(widen(bytes), Shorts);
#endif
}

INLINE Floats load(const Int8* from) { return __builtin_convertvector(widen(from), Floats); }

// An FP8 code's bits are moved to their places in a float16.
INLINE Floats load(const E4M3* from) {
  const Shorts halves = widen_to_shorts(from) << 7 & 0xbf80;
  return load(reinterpret_cast<const Float16*>(&halves));
}

INLINE Floats load(const E5M2* from) {
  const Shorts halves = widen_to_shorts(from) << 8;
  return load(reinterpret_cast<const Float16*>(&halves));
}

INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++) sum += values[lane];
  return sum;
}

INLINE float max_of_lanes(Floats values) {
  float maximum = values[0];
  UNROLL for (int lane = 1; lane < LANES; lane++) maximum = values[lane] > maximum ? values[lane] : maximum;
  return maximum;
}

// Computes exp(x) for x <= 0. NaN propagates.
INLINE Floats exponential(Floats x) {
  const Floats round = splat(ROUNDER);
  const Floats shifted = multiply_add(x, splat(1.44269504f), round), power = shifted - round;
  const Floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = multiply_add(series, rest, splat(term));
  const Floats result = series * (Floats)((((Ints)shifted & 0x1ff) + 127 & 0x1ff) << 23);
  return x < -87.f ? Floats{} : result;
}

// Returns a thread-local buffer that is aligned to a cache line. Each Owner type has a separate one.
template <class Owner>
float* thread_buffer(size_t size) {
  struct alignas(64) Line { float values[16]; };
  static thread_local std::vector<Line> lines;
  if (lines.size() * 16 <= size) lines.resize(size / 16 + 1);
  return lines.data()->values;
}

INLINE void store_scalar(float* to, float value) { *to = value; }

INLINE void store_scalar(BFloat16* to, float value) {
  uint32_t bits = read_as<uint32_t>(&value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

INLINE void store_scalar(Float16* to, float value) {
#if defined(__F16C__)
  to->bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  _Float16 half = value;
  to->bits = read_as<uint16_t>(&half);
#endif
}

// Rounds a value that is within the type's range to the nearest code, with ties to even.
template <int MANTISSA, int BIAS>
INLINE int8_t round_to_fp8(float value) {
  const uint32_t bits = read_as<uint32_t>(&value), magnitude = bits & 0x7fffffff, dropped = 23 - MANTISSA;
  const float subnormal = read_as<float>(&magnitude) * (1 << (BIAS - 1 + MANTISSA)) + ROUNDER;
  const uint32_t normal = (magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  const bool is_normal = magnitude >> 23 > 127 - BIAS;
  return bits >> 24 & 0x80 | (is_normal ? normal - ((127 - BIAS) << MANTISSA) : read_as<uint32_t>(&subnormal) & 0x7f);
}

INLINE void store_scalar(E4M3* to, float value) { to->bits = round_to_fp8<3, 7>(value); }
INLINE void store_scalar(E5M2* to, float value) { to->bits = round_to_fp8<2, 15>(value); }

INLINE void store_scalar(Int8* to, float value) {
  const float shifted = value + ROUNDER;
  to->bits = read_as<uint32_t>(&shifted);
}

// A tile of ROWS x (PANELS * PANEL) accumulators. Each sums in order of depth for any tile size, so a
// row's result does not depend on the other rows in the batch.
template <int ROWS, int PANELS, class Value = float>
struct Tile {
  static constexpr int VECTORS = PANELS * PANEL_VECTORS;
  using Vector = decltype(splat(Value{}));
  Vector sums[ROWS][VECTORS] = {};

  // sums[row][column] += sum over k of left[row][k] * right[panel of column][k][column]
  template <int PREFETCH_BYTES = 0, class Stored>
  INLINE void add(const Value* left, int64_t row_stride, const Stored* right, int64_t depth_stride,
                  int64_t panel_stride, int64_t depth) {
    // The compiler can keep a local copy in registers, because no load can alias it.
    Tile local = *this;
    const auto advance = [&](int64_t k) __attribute__((always_inline)) {
      Vector columns[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++)
        columns[v] = load(right + k * depth_stride + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * LANES);
#if defined(__AVX2__)
      // Without this barrier, the compiler loads a float32 column again for each row.
      if constexpr (ROWS > 1 && std::is_same_v<Stored, float>) {
        UNROLL for (int v = 0; v < VECTORS; v++) asm("" : "+v"(columns[v]));
      }
#endif
      UNROLL for (int row = 0; row < ROWS; row++) {
        const Vector factor = splat(left[row * row_stride + k]);
        UNROLL for (int v = 0; v < VECTORS; v++) local.sums[row][v] = multiply_add(factor, columns[v], local.sums[row][v]);
      }
    };
    int64_t k = 0;
    for (; k + 2 <= depth; k += 2) {
      if constexpr (PREFETCH_BYTES > 0) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
          UNROLL for (int at = 0; at < 2 * PANEL * int(sizeof(Stored)); at += 64)
            __builtin_prefetch(reinterpret_cast<const char*>(right + k * depth_stride + panel * panel_stride) + PREFETCH_BYTES + at);
        }
      }
      advance(k);
      advance(k + 1);
    }
    if (k < depth) advance(k);
    *this = local;
  }

  INLINE void write(int row, float* to) const {
    UNROLL for (int v = 0; v < VECTORS; v++) store(to + v * LANES, __builtin_convertvector(sums[row][v], Floats));
  }
};

// Returns the panels per tile. A tile with few rows takes several, to keep enough independent sums in flight.
constexpr int panels_for(int rows, int max_panels) {
  return max_panels == 1 || rows * max_panels * PANEL_VECTORS <= ACCUMULATORS - (LANES == 8 && rows > 1 ? 2 : 0)
             ? max_panels
             : panels_for(rows, max_panels / 2);
}

// Calls body with `rows`, from 1 to TILE_ROWS, as a compile-time constant.
template <int ROWS = TILE_ROWS, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == ROWS) body(std::integral_constant<int, ROWS>{});
  else if constexpr (ROWS > 1) with_rows<ROWS - 1>(rows, body);
}

enum Dtype { FLOAT32, BFLOAT16, FLOAT16, INT8, FP8_E4M3, FP8_E5M2, INT4, FP4 };  // as in native.py
