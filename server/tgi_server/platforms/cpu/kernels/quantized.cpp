// Multiplies by weights that have a scale for each output and each group of inputs.
//
// Codes are [strip][word of inputs][STRIP], and scales are [strip][group][STRIP], so a row reads each as one
// stream. A group is padded to a multiple of 8 inputs. Usually, each group of an input row is quantized to
// int16 with its own scale, and its products with integer codes are summed exactly in int32.
// With 4-bit codes, or with VNNI, inputs can be int8 instead, which is twice as fast. Each group is then padded
// to 32 inputs.
#include <algorithm>
#include <numeric>

#include "tile.h"

namespace {

constexpr int BLOCK = 8;        // the inputs that most formats unpack at a time
constexpr int BYTE_GROUP = 32;  // the most products of int8 and 4-bit codes that `accumulate_bytes` can sum
constexpr int PREFETCH_BYTES = 4096;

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

// For int8 inputs, a block is a whole group. Byte j of step i holds its input 8 * j + i.
struct Int4ByteFormat : IntegerScales<0> {
  using Word = int32_t;
  static constexpr int WORDS = 4, STEPS = 8;
  static INLINE Ints unpack(const Word* block, int step) {
    return read_as<Ints>(block + step / 2 * STRIP) >> step % 2 * 4 & 0x0f0f0f0f;
  }
};

// This format has Int4ByteFormat's order of inputs, but one scale for each output. Its unsigned codes need VNNI.
struct Int8ByteFormat {
  using Value = int32_t;
  using Word = int32_t;
  using Scale = float;
  static constexpr int WORDS = 8, STEPS = 8, ZERO = 128;
  static INLINE Ints unpack(const Word* block, int step) { return read_as<Ints>(block + step * STRIP); }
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
  static INLINE Floats zero(const Scale*) { return Floats{}; }
  static INLINE Floats unpack(const Word* block, int step) { return load(block + step * STRIP); }
};

int inputs_per_word(const InputGroups& groups) {
  return groups.form == InputGroups::IN_FLOAT32 ? 1 : groups.form == InputGroups::IN_INT16 ? 2 : 4;
}

// A prepared row has its values, and then a summary of each group: its scale, and its sum negated.
// The total of those sums comes last.
int64_t value_words(const InputGroups& groups) { return groups.padded_inputs / inputs_per_word(groups); }

// Writes a group as int16 or int8, with its summary. A NaN reaches the scale.
template <class Code>
INLINE void quantize_group(const float* inputs, int size, float* words, float* summary) {
  using Block = float __attribute__((vector_size(4 * BLOCK)));
  using BlockInts = int32_t __attribute__((vector_size(4 * BLOCK)));
  using BlockShorts = int16_t __attribute__((vector_size(2 * BLOCK)));
  constexpr bool IS_BYTE = sizeof(Code) == 1;
  BlockInts maxima = {}, sums = {}, bytes = {};
#pragma GCC unroll 4
  for (int at = 0; at < size; at += BLOCK) {
    const BlockInts magnitudes = read_as<BlockInts>(inputs + at) & 0x7fffffff;  // as integers, a NaN is the largest
    maxima = magnitudes > maxima ? magnitudes : maxima;
  }
  const int32_t largest = max_of_lanes(maxima);
  const float scale = std::max(read_as<float>(&largest) * (1.f / (IS_BYTE ? 127 : 32766)), 1e-30f), inverse = 1 / scale;
#pragma GCC unroll 4
  for (int at = 0; at < size; at += BLOCK) {
    const BlockInts codes = (BlockInts)(read_as<Block>(inputs + at) * inverse + ROUNDER) << 16 >> 16;
    const BlockShorts narrow = __builtin_convertvector(codes, BlockShorts);
    if constexpr (IS_BYTE) bytes |= (codes & 0xff) << at;
    else std::memcpy(words + at / 2, &narrow, sizeof narrow);
    sums += codes;
  }
  if constexpr (IS_BYTE) std::memcpy(words, &bytes, sizeof bytes);
  summary[0] = scale, summary[1] = -sum_of_lanes(sums) * scale;
}

template <class Format>
constexpr bool HAS_GROUP_SCALES = !std::is_same_v<Format, Int8ByteFormat>;
template <class Format>
constexpr bool IN_BYTES = std::is_same_v<Format, Int4ByteFormat> || std::is_same_v<Format, Int8ByteFormat>;

template <class Format>
int64_t strip_words(const InputGroups& groups) {
  return groups.padded_inputs / (IN_BYTES<Format> ? BYTE_GROUP : BLOCK) * Format::WORDS * STRIP;
}

// Adds each group's scaled products to `totals`, in order, so a row's result does not depend on the tile.
template <class Format, int ROWS>
__attribute__((noinline)) void multiply_tile(const Weights& weights, const float* prepared, int64_t stride,
                                             int64_t strip, Prefetches prefetches, float (*totals)[STRIP]) {
  using Value = typename Format::Value;
  using Vector = decltype(splat(Value{}));
  constexpr int VECTORS = panels_for(ROWS, STRIP_PANELS) * PANEL_VECTORS;
  const InputGroups& groups = *weights.groups;
  const int count = groups.count;
  const auto* first_codes = static_cast<const typename Format::Word*>(weights.panels) + strip * strip_words<Format>(groups);
  constexpr int STEP_BYTES = VECTORS * LANES * sizeof *first_codes;
  const char* ahead = reinterpret_cast<const char*>(first_codes) + prefetches.distance;
  for (int column = 0; column < STRIP; column += VECTORS * LANES) {
    const auto* codes = first_codes + column;
    const auto* scales = static_cast<const typename Format::Scale*>(weights.scales) + (HAS_GROUP_SCALES<Format> ? strip * count * STRIP + column : 0);
    RowPointers<ROWS> inputs(prepared, stride), summaries(prepared + value_words(groups), stride);
    for (int group = 0, at = 0; group < count; at = groups.values[group++], summaries.advance(2)) {
      Vector sums[ROWS][VECTORS] = {};
      do {
        UNROLL for (int step = 0; step < Format::STEPS; step++) {
          constexpr int STEPS_PER_WORD = Format::STEPS / Format::WORDS;
          if (step % STEPS_PER_WORD == 0) {
            prefetch<STEP_BYTES>(ahead);
            ahead += STEP_BYTES / 16 * prefetches.sixteenths;
          }
          // Without this barrier, the compiler keeps the packed words in registers that the sums need.
          asm("" : "+r"(codes));
          Vector columns[VECTORS];
          UNROLL for (int v = 0; v < VECTORS; v++) {
            columns[v] = Format::unpack(codes + v * LANES, step);
            if constexpr (ROWS > 1 && !HAS_GROUP_SCALES<Format>) keep_in_register(columns[v]);
          }
          UNROLL for (int row = 0; row < ROWS; row++) {
            const Vector factor = splat(read_as<Value>(inputs[row] + step));
            if constexpr (IN_BYTES<Format>) accumulate_bytes(sums[row], factor, columns);
            else accumulate(sums[row], factor, columns);
          }
        }
        codes += Format::WORDS * STRIP;
        inputs.advance(Format::STEPS);
      } while (!IN_BYTES<Format> && (at += BLOCK) < groups.values[group]);
      asm volatile("" ::: "memory");  // or the compiler keeps copies of the totals, and spills them
      const auto add = [&](int row, int v, Floats scale, Floats product) __attribute__((always_inline)) {
        float* total = totals[row] + column + v * LANES;
        store(total, multiply_add(scale, product, load(total)));
      };
      if constexpr (HAS_GROUP_SCALES<Format>) {
        prefetch<VECTORS * LANES * sizeof *scales>(scales, PREFETCH_BYTES / 4);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Floats scale = Format::scale(scales + v * LANES), zero = Format::zero(scales + v * LANES);
          UNROLL for (int row = 0; row < ROWS; row++) {
            if constexpr (IN_BYTES<Format>) sums[row][v] = finish_bytes(sums[row][v]);
            Floats product = __builtin_convertvector(sums[row][v], Floats);
            if constexpr (!std::is_same_v<Format, Fp8Format>)
              product = multiply_add(zero, splat(summaries[row][1]), product * summaries[row][0]);
            add(row, v, scale, product);
          }
        }
        scales += STRIP;
      } else {
        UNROLL for (int row = 0; row < ROWS; row++) {
          const Floats scale = splat(summaries[row][0]);
          UNROLL for (int v = 0; v < VECTORS; v++) add(row, v, scale, __builtin_convertvector(sums[row][v], Floats));
        }
      }
    }
  }
}

template <class Format>
void multiply_strip(const Weights& weights, const float* prepared, int64_t rows, float* const* outputs,
                    int64_t strip, int64_t columns) {
  const int64_t stride = prepared_size(weights), strip_bytes = strip_words<Format>(*weights.groups) * sizeof(typename Format::Word);
  const auto bias = [&](int column) { return weights.bias ? load(weights.bias + strip * STRIP + column) : Floats{}; };
  for (int64_t row = 0; row < rows;) {
    const int size = next_tile_rows(HAS_GROUP_SCALES<Format> ? GROUP_TILES : INT8_TILES, rows - row);
    alignas(64) float totals[MAX_TILE_ROWS][STRIP];
    for (int at = 0; at < size; at++) {
      prefetch<STRIP * sizeof(float)>(outputs[row + at] + strip * STRIP);
      for (int column = 0; column < STRIP; column += LANES)
        store(totals[at] + column, HAS_GROUP_SCALES<Format> ? bias(column) : Floats{});
    }
    // A tile that passes over the strip only once follows its own reads. Others share the prefetching of the next strip.
    const bool is_only_pass = size == rows && panels_for(size, STRIP_PANELS) == STRIP_PANELS;
    const Prefetches prefetches{is_only_pass ? PREFETCH_BYTES : strip_bytes + strip_bytes * row / rows, (16 * size + rows - 1) / rows};
    with_rows(size, [&](auto constant) {
      multiply_tile<Format, constant.value>(weights, prepared + row * stride, stride, strip, prefetches, totals);
    });
    for (int at = 0; at < size; at++, row++) {
      float* to = columns == STRIP ? outputs[row] + strip * STRIP : totals[at];
      for (int column = 0; column < STRIP; column += LANES) {
        Floats values = load(totals[at] + column);
        if constexpr (!HAS_GROUP_SCALES<Format>) {
          values += Format::ZERO * prepared[row * stride + value_words(*weights.groups) + 2 * weights.groups->count];
          values = multiply_add(values, load(static_cast<const float*>(weights.scales) + strip * STRIP + column), bias(column));
        }
        store(to + column, values);
      }
      if (columns < STRIP) std::copy_n(to, columns, outputs[row] + strip * STRIP);
    }
  }
}

template <class Format>
auto strip_function(const InputGroups& groups) {
  return groups.form == InputGroups::IN_FLOAT32 ? multiply_strip<InFloat32<Format>> : multiply_strip<Format>;
}

}  // namespace

int64_t prepared_size(const Weights& weights) {
  return odd_cache_lines(value_words(*weights.groups) + 2 * weights.groups->count + 1);
}

void prepare_row(const Weights& weights, const float* input, float* prepared) {
  const InputGroups& groups = *weights.groups;
  const int32_t* order = groups.values + groups.count;
  const bool in_int8 = groups.form == InputGroups::IN_INT8;
  float *summaries = prepared + value_words(groups), total = 0;
  for (int group = 0, start = 0, written = 0; group < groups.count; start = groups.values[group++]) {
    const int size = groups.values[group] - start, padded = in_int8 ? BYTE_GROUP : (size + BLOCK - 1) / BLOCK * BLOCK;
    const float* values = input + start;
    if (groups.is_reordered || padded != size) {
      float* gathered = thread_buffer<InputGroups>(padded);
      for (int at = 0; at < size; at++) gathered[at] = groups.is_reordered ? input[order[start + at]] : values[at];
      std::fill(gathered + size, gathered + padded, 0.f);
      values = gathered;
    }
    float* summary = summaries + 2 * group;
    if (groups.form == InputGroups::IN_FLOAT32) {
      std::copy_n(values, padded, prepared + written);
      summary[0] = 1, summary[1] = -std::reduce(values, values + padded, 0.f);
    } else if (in_int8) {
      quantize_group<int8_t>(values, BYTE_GROUP, prepared + written / 4, summary);
    } else {
      quantize_group<int16_t>(values, padded, prepared + written / 2, summary);
    }
    written += padded, total += summary[1];
  }
  summaries[2 * groups.count] = total;
}

void multiply_by_groups(const Weights& weights, int64_t dtype, const float* prepared, int64_t rows,
                        float* const* outputs, int64_t strip, int64_t columns) {
  const bool in_int8 = weights.groups->form == InputGroups::IN_INT8;
#if defined(VNNI)
  if (in_int8 && dtype == INT8) return multiply_strip<Int8ByteFormat>(weights, prepared, rows, outputs, strip, columns);
#endif
  const auto multiply = in_int8 ? multiply_strip<Int4ByteFormat>
                        : dtype == INT4 ? strip_function<Int4Format>(*weights.groups)
                        : dtype == INT8 ? strip_function<Int8Format>(*weights.groups)
                        : dtype == FP4 ? strip_function<Fp4Format>(*weights.groups)
                                       : multiply_strip<Fp8Format>;
  multiply(weights, prepared, rows, outputs, strip, columns);
}
