// Computes output = base + input x lora_a[slot]^T x lora_b[slot]. Each token reads only its own adapter slot.
#include <algorithm>

#include "tile.h"

namespace {

constexpr int64_t GROUP_ROWS = 4;  // adjacent tokens with the same slot share its weight loads

template <int ROWS>
void apply_adapter(const Lora& p, int64_t first, int64_t slot) {
  const int64_t rank = p.ranks[slot];
  const float *lora_a = p.lora_a + slot * p.max_rank * p.inputs, *lora_b = p.lora_b + slot * p.max_rank * p.outputs;
  const float *input = p.input + first * p.input_stride, *base = p.base + first * p.base_stride;
  float *output = p.output + first * p.output_stride, *low_rank = thread_buffer<Lora>(ROWS * rank);
  for (int64_t r = 0; r < rank; r++, lora_a += p.inputs) {
    Floats sums[ROWS][2] = {};
    int64_t at = 0;
    for (; at + 2 * LANES <= p.inputs; at += 2 * LANES) {
      UNROLL for (int v = 0; v < 2; v++) {
        const Floats weights = load(lora_a + at + v * LANES);
        UNROLL for (int row = 0; row < ROWS; row++)
          sums[row][v] = multiply_add(load(input + row * p.input_stride + at + v * LANES), weights, sums[row][v]);
      }
    }
    for (int row = 0; row < ROWS; row++) {
      float sum = sum_of_lanes(sums[row][0] + sums[row][1]);
      for (int64_t rest = at; rest < p.inputs; rest++) sum += input[row * p.input_stride + rest] * lora_a[rest];
      low_rank[r * ROWS + row] = sum;
    }
  }
  int64_t at = 0;
  for (; at + 2 * LANES <= p.outputs; at += 2 * LANES) {
    Floats sums[ROWS][2] = {};
    for (int64_t r = 0; r < rank; r++) {
      UNROLL for (int v = 0; v < 2; v++) {
        const Floats weights = load(lora_b + r * p.outputs + at + v * LANES);
        UNROLL for (int row = 0; row < ROWS; row++)
          sums[row][v] = multiply_add(splat(low_rank[r * ROWS + row]), weights, sums[row][v]);
      }
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int v = 0; v < 2; v++) {
        const int64_t column = at + v * LANES;
        store(output + row * p.output_stride + column, load(base + row * p.base_stride + column) + sums[row][v]);
      }
    }
  }
  for (; at < p.outputs; at++) {
    for (int row = 0; row < ROWS; row++) {
      float sum = 0;
      for (int64_t r = 0; r < rank; r++) sum += low_rank[r * ROWS + row] * lora_b[r * p.outputs + at];
      output[row * p.output_stride + at] = base[row * p.base_stride + at] + sum;
    }
  }
}

}  // namespace

void lora(const Lora& p, int64_t tokens) {
#pragma omp for schedule(guided)
  for (int64_t group = 0; group < tokens; group += GROUP_ROWS) {
    for (int64_t first = group, end = std::min(tokens, group + GROUP_ROWS), count; first < end; first += count) {
      const int32_t slot = p.slots[first];
      for (count = 1; first + count < end && p.slots[first + count] == slot;) count++;
      if (slot >= 0 && p.ranks[slot]) {
        with_rows<GROUP_ROWS>(count, [&](auto rows) { apply_adapter<rows.value>(p, first, slot); });
        continue;
      }
      for (int64_t token = first; token < first + count; token++)
        std::memcpy(p.output + token * p.output_stride, p.base + token * p.base_stride, p.outputs * sizeof(float));
    }
  }
}
