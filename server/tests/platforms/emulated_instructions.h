// Lets a processor with AVX2 run the kernels' code for AVX-512 and VNNI, the latter with -DEMULATE_VNNI.
// A 512-bit instruction runs as AVX2's on each half, and the VNNI instructions are written out.
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

template <class To, class From>
inline To part(const From& from, int index) {
  To to;
  std::memcpy(&to, reinterpret_cast<const char*>(&from) + index * sizeof to, sizeof to);
  return to;
}

template <class Whole, class Half>
inline Whole join(Half low, Half high) {
  const Half halves[] = {low, high};
  return part<Whole>(halves, 0);
}

// Adds to each 32-bit lane the products of the elements in it.
template <class Left, class Right, class Vector>
__attribute__((noinline)) Vector dot(Vector sums, Vector left, Vector right) {
  uint32_t lanes[sizeof(Vector) / 4];
  std::memcpy(lanes, &sums, sizeof sums);
  for (unsigned at = 0; at < sizeof(Vector) / sizeof(Left); at++)
    lanes[at * sizeof(Left) / 4] += part<Left>(left, at) * part<Right>(right, at);
  return part<Vector>(lanes, 0);
}

#define BY_HALVES(name, Result, Half)                                                                           \
  template <class... Wholes>                                                                                    \
  __attribute__((noinline)) Result name(Wholes... wholes) {                                                     \
    return join<Result>(_mm256_##name(part<Half>(wholes, 0)...), _mm256_##name(part<Half>(wholes, 1)...));      \
  }
BY_HALVES(fmadd_ps, __m512, __m256)
BY_HALVES(max_ps, __m512, __m256)
BY_HALVES(madd_epi16, __m512i, __m256i)
BY_HALVES(maddubs_epi16, __m512i, __m256i)
BY_HALVES(shuffle_epi8, __m512i, __m256i)
BY_HALVES(cvtepi8_epi16, __m512i, __m128i)
BY_HALVES(cvtepu16_epi32, __m512i, __m128i)
BY_HALVES(cvtph_ps, __m512, __m128i)

inline __m512i slli_epi32(__m512i lanes, int bits) { return (__m512i)((__v16su)lanes << bits); }
inline __m512i cvtepi8_epi32(__m128i bytes) {
  return join<__m512i>(_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)));
}
inline __m512i broadcast_i32x4(__m128i quarter) {
  return join<__m512i>(_mm256_broadcastsi128_si256(quarter), _mm256_broadcastsi128_si256(quarter));
}

}  // namespace emulated

#define __AVX512BW__ 1
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_max_ps emulated::max_ps
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_cvtepi8_epi16 emulated::cvtepi8_epi16
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_slli_epi32 emulated::slli_epi32
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_broadcast_i32x4 emulated::broadcast_i32x4
// The kernels' empty asm statements would ask for registers that AVX2 lacks.
#define asm(...)

#if defined(EMULATE_VNNI)
#define __AVX512VNNI__ 1
#define _mm512_dpwssd_epi32 emulated::dot<int16_t, int16_t>
#define _mm512_dpbusd_epi32 emulated::dot<uint8_t, int8_t>
#endif
