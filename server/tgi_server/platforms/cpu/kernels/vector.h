// SIMD types and operations for the target processor.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// LANES floats fill a register; a tile keeps up to ACCUMULATORS registers of sums.
#if defined(__AVX512BW__)
constexpr int LANES = 16, ACCUMULATORS = 24;
using Register = __m512i;
#define INTRINSIC(name) _mm512_##name
#if defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#endif
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 12;
using Register = __m256i;
#define INTRINSIC(name) _mm256_##name
#if defined(__AVXVNNI__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif
#elif defined(__x86_64__)
constexpr int LANES = 4, ACCUMULATORS = 12;
#else
constexpr int LANES = 4, ACCUMULATORS = 24;
#endif

// Packed data is laid out in panels of this many columns, on every processor.
constexpr int PANEL = 16;
constexpr int PANEL_VECTORS = PANEL / LANES;
constexpr int STRIP_PANELS = 4;  // a thread's unit of work; a packed weight holds whole strips
constexpr int STRIP = STRIP_PANELS * PANEL;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
#if defined(__aarch64__)
using Half = __fp16;  // g++ 12 has no _Float16 there
#else
using Half = _Float16;
#endif
struct BFloat16Pair { BFloat16 first, second; };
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

// Stops the compiler from loading a value again or regrouping sums, either of which costs registers or time.
template <class Vector>
INLINE void keep_in_register(Vector& value) {
#if defined(INTRINSIC)
  asm("" : "+v"(value));
#endif
}

// The FMA is explicit, because results would differ in their bits if the compiler fused only some tiles.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(INTRINSIC) && defined(__FMA__)
  return INTRINSIC(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  UNROLL for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

// Returns `b` if either is NaN.
INLINE Floats larger(Floats a, Floats b) {
#if defined(INTRINSIC)
  return INTRINSIC(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE Ints splat(int32_t value) { return value - Ints{}; }

// Each lane of `a` and `b` is a pair of int16, and each lane of the result is the sum of their two products.
INLINE Ints multiply_pairs(Ints a, Ints b) {
#if defined(INTRINSIC)
  return (Ints)INTRINSIC(madd_epi16)((Register)a, (Register)b);
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Adds integer products two at a time, an order in which AMD's cores spread them better over their units.
template <class Terms, int VECTORS, class Product>
INLINE void add_products(Ints (&sums)[VECTORS], Product product) {
  UNROLL for (int v = 0; v < VECTORS; v += 2) {
    Terms first = product(v), second = product(v + 1);
#if defined(INTRINSIC)
    asm("" : "+v"(first), "+v"(second));
#endif
    sums[v] = (Ints)((Terms)sums[v] + first), sums[v + 1] = (Ints)((Terms)sums[v + 1] + second);
    keep_in_register(sums[v]), keep_in_register(sums[v + 1]);
  }
}

// The next functions add to each of `sums` the product of `factor` and a column.
template <int VECTORS>
INLINE void accumulate(Floats (&sums)[VECTORS], Floats factor, const Floats (&columns)[VECTORS]) {
  UNROLL for (int v = 0; v < VECTORS; v++) {
    sums[v] = multiply_add(factor, columns[v], sums[v]);
    keep_in_register(sums[v]);
  }
}

// Each lane of the factor and the columns is a pair of int16.
template <int VECTORS>
INLINE void accumulate(Ints (&sums)[VECTORS], Ints factor, const Ints (&columns)[VECTORS]) {
#if defined(VNNI)
  UNROLL for (int v = 0; v < VECTORS; v++) {
    sums[v] = (Ints)VNNI(dpwssd)((Register)sums[v], (Register)factor, (Register)columns[v]);
    keep_in_register(sums[v]);
  }
#else
  add_products<Ints>(sums, [&](int v) { return multiply_pairs(factor, columns[v]); });
#endif
}

#if defined(__AVX512BF16__)
// Each lane of the factor and the columns is a pair of bfloat16. Subnormal values count as zero.
template <int VECTORS>
INLINE void accumulate(Floats (&sums)[VECTORS], Ints factor, const Ints (&columns)[VECTORS]) {
  UNROLL for (int v = 0; v < VECTORS; v++) {
    sums[v] = _mm512_dpbf16_ps(sums[v], (__m512bh)factor, (__m512bh)columns[v]);
    keep_in_register(sums[v]);
  }
}
#endif

// Each lane of the factor is four int8, and each lane of the columns four uint8. Without VNNI, a lane of the
// sums is a pair of int16, neither of which may overflow. `finish_bytes` gives the lane's total.
template <int VECTORS>
INLINE void accumulate_bytes(Ints (&sums)[VECTORS], Ints factor, const Ints (&columns)[VECTORS]) {
#if defined(VNNI)
  UNROLL for (int v = 0; v < VECTORS; v++) {
    sums[v] = (Ints)VNNI(dpbusd)((Register)sums[v], (Register)columns[v], (Register)factor);
    keep_in_register(sums[v]);
  }
#else
  using Pairs = int16_t __attribute__((vector_size(4 * LANES)));
  add_products<Pairs>(sums, [&](int v) {
#if defined(INTRINSIC)
    return (Pairs)INTRINSIC(maddubs_epi16)((Register)columns[v], (Register)factor);
#else
    const Pairs a = (Pairs)factor, b = (Pairs)columns[v];
    return (a << 8 >> 8) * (b & 0xff) + (a >> 8) * (b >> 8 & 0xff);
#endif
  });
#endif
}

INLINE Ints finish_bytes(Ints sums) {
#if defined(VNNI)
  return sums;
#else
  return multiply_pairs(sums, splat(0x00010001));
#endif
}

INLINE Ints load(const Int8Pair* from) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_cvtepi8_epi16(read_as<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(read_as<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * LANES)));
  using Widened = int16_t __attribute__((vector_size(4 * LANES)));
  return (Ints)__builtin_convertvector(read_as<Bytes>(from), Widened);
#endif
}

INLINE Ints load(const BFloat16Pair* from) { return read_as<Ints>(from); }

INLINE Floats load(const float* from) { return read_as<Floats>(from); }

INLINE Floats load(const BFloat16* from) {
#if defined(__AVX512BW__)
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
#if defined(__AVX512BW__)
  return _mm512_cvtph_ps(read_as<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#elif defined(__x86_64__)
  // The compiler would call a function for each value. The product corrects the exponent's bias.
  const Ints halves = __builtin_convertvector(read_as<Shorts>(from), Ints), magnitudes = halves & 0x7fff;
  const Ints finite = (Ints)((Floats)(magnitudes << 13) * 0x1p112f);
  return (Floats)(finite | (magnitudes >= 0x7c00 & 0x7f800000) | (halves ^ magnitudes) << 16);
#else
  Floats values;
  UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = read_as<Half>(from + lane);
  return values;
#endif
}

INLINE Ints widen(const void* bytes) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_cvtepi8_epi32(read_as<__m128i>(static_cast<const char*>(bytes)));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
  using Bytes = int8_t __attribute__((vector_size(LANES)));
  return __builtin_convertvector(read_as<Bytes>(static_cast<const char*>(bytes)), Ints);
#endif
}

INLINE Shorts widen_to_shorts(const void* bytes) {
#if defined(__AVX512BW__)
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

template <int HALF, class Vector, int... LANE>
INLINE Vector swap_lanes(Vector lanes, std::integer_sequence<int, LANE...>) {
  return __builtin_shufflevector(lanes, lanes, (LANE ^ HALF)...);
}

// Combines a vector's lanes by halves, which takes fewer instructions than one lane at a time.
template <class Vector, int HALF = sizeof(Vector) / 8, class Combine>
INLINE auto reduce_lanes(Vector lanes, Combine combine) {
  lanes = combine(lanes, swap_lanes<HALF>(lanes, std::make_integer_sequence<int, sizeof lanes / 4>{}));
  if constexpr (HALF > 1) return reduce_lanes<Vector, HALF / 2>(lanes, combine);
  else return lanes[0];
}

template <class Vector>
INLINE auto sum_of_lanes(Vector lanes) {
  return reduce_lanes(lanes, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
INLINE auto max_of_lanes(Vector lanes) {
  return reduce_lanes(lanes, [](Vector a, Vector b) { return a > b ? a : b; });
}

// Computes exp(x) for x <= 0, with a relative error under 3e-7. NaN propagates.
INLINE Floats exponential(Floats x) {
  const Floats round = splat(ROUNDER + 127);  // which leaves the power's biased exponent in the low bits
  const Floats shifted = multiply_add(x, splat(1.44269504f), round), power = shifted - round;
  const Floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
  // A minimax polynomial for |rest| <= ln(2) / 2.
  Floats series = splat(0.00829030667f);
  UNROLL for (float term : {0.0418979749f, 0.166676372f, 0.499991506f, 0.999999702f, 1.f})
    series = multiply_add(series, rest, splat(term));
  return x < -87.f ? Floats{} : series * (Floats)((Ints)shifted << 23);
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
  Half half = value;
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
