// Multiplies by weights that have a scale for each output and each group of inputs.
//
// Codes are [strip][word of inputs][STRIP], and scales are [strip][group][STRIP], so a row reads each as one
// stream. A group is padded to a multiple of 8 inputs. Usually, each group of an input row is quantized to
// int16 with its own scale, and its products with integer codes are summed exactly in int32.
#include <algorithm>
#include <numeric>

#include "kernels.h"
#include "vector.h"

namespace {

constexpr int BLOCK = 8;  // the inputs that a format unpacks at a time
constexpr int PREFETCH_BYTES = 2048;

// The low byte of an integer format's float32 scale holds its zero point.
template <int OFFSET>
struct IntegerScales {
  using Value = int32_t;  // a pair of int16 inputs
  using Scale = int32_t;
  static INLINE Floats scale(const Scale* from) { return (Floats)(read_as<Ints>(from) & ~0xff); }
  static INLINE Floats zero(const Scale* from) { return __builtin_convertvector((read_as<Ints>(from) & 0xff) - OFFSET, Floats); }
};

// A word's low half holds the even inputs of a block, and its high half the odd ones.
struct Int4Format : IntegerScales<0> {
  using Word = int32_t;
  static constexpr int WORDS = 1, STEPS = 4;  // for each block
  static INLINE Ints unpack(const Word* block, int step) { return read_as<Ints>(block) >> 4 * step & 0x000f000f; }
};

struct Int8Format : IntegerScales<128> {
  using Word = Int8Pair;
  static constexpr int WORDS = 4, STEPS = 4;
  static INLINE Ints unpack(const Word* block, int step) { return load(block + step * STRIP); }
};

// A code is the rank of an E2M1 value, and LEVELS has twice that value plus 12. A scale is an exponent.
struct Fp4Format : Int4Format {
  using Scale = uint8_t;
  static constexpr uint8_t LEVELS[16] = {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24};
  static INLINE Floats scale(const Scale* from) { return (Floats)((widen(from) & 0xff) << 23) * .5f; }
  static INLINE Floats zero(const Scale*) { return splat(12.f); }
  static INLINE Ints unpack(const Word* block, int step) {
    Ints ranks = Int4Format::unpack(block, step);
#if defined(__AVX512BW__)
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read_as<__m128i>(LEVELS)), (__m512i)ranks);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(LEVELS)), (__m256i)ranks);
#else
    UNROLL for (int lane = 0; lane < LANES; lane++) ranks[lane] = LEVELS[ranks[lane] & 15] | LEVELS[ranks[lane] >> 16] << 16;
    return ranks;
#endif
  }
};

// Multiplies an integer format's codes by inputs that are not quantized.
template <class Format>
struct InFloat32 : Format {
  using Value = float;
  static constexpr int STEPS = BLOCK;
  static INLINE Floats unpack(const typename Format::Word* block, int step) {
    return __builtin_convertvector(Format::unpack(block, step / 2) << (step % 2 ? 0 : 16) >> 16, Floats);
  }
};

struct Fp8Format {
  using Value = float;
  using Word = E4M3;
  using Scale = float;
  static constexpr int WORDS = BLOCK, STEPS = BLOCK;
  static INLINE Floats scale(const Scale* from) { return load(from) * E4M3::UNIT; }
  static INLINE Floats unpack(const Word* block, int step) { return load(block + step * STRIP); }
};

// A prepared row has its values, and then a summary of each group: its scale, and its sum negated.
int64_t value_words(const InputGroups& groups) { return groups.padded_inputs / (groups.in_float32 ? 1 : 2); }

// Writes a group as int16, with its summary. A NaN reaches the scale.
INLINE void quantize_group(const float* inputs, int size, int32_t* pairs, float* summary) {
  using Block = float __attribute__((vector_size(4 * BLOCK)));
  using BlockInts = int32_t __attribute__((vector_size(4 * BLOCK)));
  using BlockShorts = int16_t __attribute__((vector_size(2 * BLOCK)));
  Block values;
  BlockInts maxima = {}, sums = {};
  for (int at = 0; at < size; at += BLOCK) {
    std::memcpy(&values, inputs + at, sizeof values);
    const BlockInts magnitudes = (BlockInts)values & 0x7fffffff;  // as integers, a NaN is the largest
    maxima = magnitudes > maxima ? magnitudes : maxima;
  }
  int32_t largest = 0, sum = 0;
  UNROLL for (int lane = 0; lane < BLOCK; lane++) largest = std::max(largest, maxima[lane]);
  const float scale = std::max(read_as<float>(&largest) / 32766, 1e-30f), inverse = 1 / scale;
  for (int at = 0; at < size; at += BLOCK) {
    std::memcpy(&values, inputs + at, sizeof values);
    const BlockInts codes = (BlockInts)(values * inverse + ROUNDER) << 16 >> 16;
    const BlockShorts narrow = __builtin_convertvector(codes, BlockShorts);
    std::memcpy(pairs + at / 2, &narrow, sizeof narrow);
    sums += codes;
  }
  UNROLL for (int lane = 0; lane < BLOCK; lane++) sum += sums[lane];
  summary[0] = scale, summary[1] = -sum * scale;
}

// Adds each group's scaled products to `totals`, in order, so a row's result does not depend on the tile.
template <class Format, int ROWS>
__attribute__((noinline)) void multiply_tile(const Weights& weights, const float* prepared, int64_t stride,
                                             int64_t summaries, int64_t strip, float (*totals)[STRIP]) {
  using Value = typename Format::Value;
  using Vector = decltype(splat(Value{}));
  constexpr int VECTORS = panels_for(ROWS, STRIP_PANELS) * PANEL_VECTORS;
  const InputGroups& groups = *weights.groups;
  for (int column = 0; column < STRIP; column += VECTORS * LANES) {
    const auto* codes = static_cast<const typename Format::Word*>(weights.panels);
    const auto* scales = static_cast<const typename Format::Scale*>(weights.scales);
    codes += strip * (groups.padded_inputs / BLOCK) * Format::WORDS * STRIP + column;
    scales += strip * groups.count * STRIP + column;
    const Value* inputs = reinterpret_cast<const Value*>(prepared);
    for (int group = 0, at = 0; group < groups.count; at = groups.values[group++], scales += STRIP) {
      Vector sums[ROWS][VECTORS] = {};
      for (; at < groups.values[group]; at += BLOCK, codes += Format::WORDS * STRIP, inputs += Format::STEPS) {
        UNROLL for (int word = 0; word < Format::WORDS; word++) {
          UNROLL for (int byte = 0; byte < VECTORS * LANES * int(sizeof *codes); byte += 64)
            __builtin_prefetch(reinterpret_cast<const char*>(codes + word * STRIP) + PREFETCH_BYTES + byte);
        }
        UNROLL for (int step = 0; step < Format::STEPS; step++) {
          // Without this barrier, the compiler keeps the packed words in registers that the sums need.
          asm("" : "+r"(codes));
          Vector columns[VECTORS];
          UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = Format::unpack(codes + v * LANES, step);
          UNROLL for (int row = 0; row < ROWS; row++) {
            const Vector factor = splat(read_as<Value>(inputs + row * stride + step));
            UNROLL for (int v = 0; v < VECTORS; v++) sums[row][v] = multiply_add(factor, columns[v], sums[row][v]);
          }
        }
      }
      UNROLL for (int v = 0; v < VECTORS; v++) {
        UNROLL for (int row = 0; row < ROWS; row++) {
          Floats product = __builtin_convertvector(sums[row][v], Floats);
          if constexpr (!std::is_same_v<Format, Fp8Format>) {
            const float* summary = prepared + row * stride + summaries + 2 * group;
            product = multiply_add(Format::zero(scales + v * LANES), splat(summary[1]), product * summary[0]);
          }
          float* total = totals[row] + column + v * LANES;
          store(total, multiply_add(Format::scale(scales + v * LANES), product, load(total)));
        }
      }
    }
  }
}

template <class Format>
void multiply_strip(const Weights& weights, const float* prepared, int64_t rows, float* const* outputs,
                    int64_t strip, int64_t columns) {
  const int64_t stride = prepared_size(weights), summaries = value_words(*weights.groups);
  for (int64_t row = 0, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS; tiles > 0; tiles--) {
    const int size = (rows - row + tiles - 1) / tiles;
    alignas(64) float totals[TILE_ROWS][STRIP];
    for (int at = 0; at < size; at++) {
      if (weights.bias) std::copy_n(weights.bias + strip * STRIP, STRIP, totals[at]);
      else std::fill_n(totals[at], STRIP, 0.f);
    }
    with_rows(size, [&](auto constant) {
      multiply_tile<Format, constant.value>(weights, prepared + row * stride, stride, summaries, strip, totals);
    });
    for (int at = 0; at < size; at++) std::copy_n(totals[at], columns, outputs[row++] + strip * STRIP);
  }
}

template <class Format>
auto strip_function(const InputGroups& groups) {
  return groups.in_float32 ? multiply_strip<InFloat32<Format>> : multiply_strip<Format>;
}

}  // namespace

int64_t prepared_size(const Weights& weights) {
  // An odd number of cache lines keeps a tile's rows in different sets of the processor's cache.
  return (value_words(*weights.groups) + 2 * weights.groups->count + 15) / 16 * 16 | 16;
}

void prepare_row(const Weights& weights, const float* input, float* prepared) {
  const InputGroups& groups = *weights.groups;
  const int32_t* order = groups.values + groups.count;
  float* summaries = prepared + value_words(groups);
  for (int group = 0, start = 0, written = 0; group < groups.count; start = groups.values[group++]) {
    const int size = groups.values[group] - start, padded = (size + BLOCK - 1) / BLOCK * BLOCK;
    const float* values = input + start;
    if (groups.is_reordered || padded != size) {
      float* gathered = thread_buffer<InputGroups>(padded);
      for (int at = 0; at < size; at++) gathered[at] = groups.is_reordered ? input[order[start + at]] : values[at];
      std::fill(gathered + size, gathered + padded, 0.f);
      values = gathered;
    }
    float* summary = summaries + 2 * group;
    if (groups.in_float32) {
      std::copy_n(values, padded, prepared + written);
      summary[0] = 1, summary[1] = -std::reduce(values, values + padded, 0.f);
    } else {
      quantize_group(values, padded, reinterpret_cast<int32_t*>(prepared) + written / 2, summary);
    }
    written += padded;
  }
}

void multiply_by_groups(const Weights& weights, int64_t dtype, const float* prepared, int64_t rows,
                        float* const* outputs, int64_t strip, int64_t columns) {
  const auto multiply = dtype == INT4 ? strip_function<Int4Format>(*weights.groups)
                        : dtype == INT8 ? strip_function<Int8Format>(*weights.groups)
                        : dtype == FP4 ? strip_function<Fp4Format>(*weights.groups)
                                       : multiply_strip<Fp8Format>;
  multiply(weights, prepared, rows, outputs, strip, columns);
}
