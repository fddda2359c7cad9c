// The library's entry points, which run one kernel or replay a recorded step. The enums match the Python
// package cpu/graphs.
#include <algorithm>
#include <cmath>

#include "tile.h"

namespace {

enum OpCode { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, SQUARE_ROOT, SIGMOID, SUM, MINIMUM, MAXIMUM, SOFTMAX, TOP_K, GATHER };
enum Kind { ARITHMETIC, LINEAR, ATTENTION, LORA, GROUPED_LINEAR };
enum MemorySpace { FRAME, SCRATCH, CONSTANTS };

struct Operand {
  int32_t space, offset, step;
};

struct Instruction {
  int32_t code, size, target_size;  // `size` is the left operand's
  Operand target, left, right;
};

struct Stage {
  int64_t kind;
  const void* arguments;
  int64_t count;
};

INLINE Floats load_spaced(const float* from, int step) {
  if (step < 2) return step ? load(from) : splat(*from);
  Floats values;
  UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = from[lane * step];
  return values;
}

// `spaces` are the token's frame, the thread's scratch and the constants. What the instruction uses of the frame
// is prefetched from the one that lies `next_frame` further on, since a prefill's frames exceed the caches.
template <class Function>
INLINE void apply(const Instruction& instruction, float* const* spaces, int64_t next_frame, Function function) {
  const auto [code, size, target_size, target, left, right] = instruction;
  float* to = spaces[target.space] + target.offset;
  const float *a = spaces[left.space] + left.offset, *b = spaces[right.space] + right.offset;
  const auto ahead = [&](const float* data, Operand operand) { return data + (operand.space == FRAME ? next_frame : 0); };
  const float *next_a = ahead(a, left), *next_b = ahead(b, right), *next_to = ahead(to, target);
  int at = 0;
  const auto run = [&, size = size](int a_step, int b_step) __attribute__((always_inline)) {
    for (; at + LANES <= size; at += LANES) {
      for (const float* line : {next_a + at * a_step, next_b + at * b_step, next_to + at}) __builtin_prefetch(line, 0, 2);
      store(to + at, function(load_spaced(a + at * a_step, a_step), load_spaced(b + at * b_step, b_step)));
    }
  };
  // The usual steps have loops of their own, with no branch inside.
  if (left.step == 1 && right.step == 1) run(1, 1);
  else if (left.step == 1 && right.step == 0) run(1, 0);
  else run(left.step, right.step);
  for (; at < size; at++) to[at] = function(splat(a[at * left.step]), splat(b[at * right.step]))[0];
}

float sum(const float* terms, int size) {
  Floats sums[4] = {};
  int at = 0;
  for (; at + 4 * LANES <= size; at += 4 * LANES) {
    UNROLL for (int v = 0; v < 4; v++) sums[v] += load(terms + at + v * LANES);
  }
  for (; at < size; at++) sums[at / LANES % 4][at % LANES] += terms[at];
  return sum_of_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(x < 0 ? x : -x);
  return (x < 0 ? small : splat(1.f)) / (1 + small);
}

INLINE Floats square_root(Floats x) {
  UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = std::sqrt(x[lane]);
  return x;
}

void softmax(const float* logits, int size, float* to) {
  const float maximum = *std::max_element(logits, logits + size);
  int at = 0;
  for (; at + LANES <= size; at += LANES) store(to + at, exponential(load(logits + at) - maximum));
  for (; at < size; at++) to[at] = exponential(splat(logits[at] - maximum))[0];
  const float total = sum(to, size);
  for (at = 0; at < size; at++) to[at] /= total;
}

// Writes the indices of the k largest values, largest first. As in torch, a NaN is the largest.
void top_k(const float* values, int size, float* indices, int k) {
  const auto exceeds = [](float a, float b) { return a > b || (a != a && b == b); };
  for (int index = 0; index < size; index++) {
    int at = std::min(index, k);
    for (; at > 0 && exceeds(values[index], values[int(indices[at - 1])]); at--)
      if (at < k) indices[at] = indices[at - 1];
    if (at < k) indices[at] = index;
  }
}

// An index that is out of range gives NaN, which fails only its own request.
void gather(const float* values, int size, const float* indices, float* to, int count) {
  for (int at = 0; at < count; at++) to[at] = indices[at] >= 0 && indices[at] < size ? values[int(indices[at])] : NAN;
}

void execute(const Instruction& instruction, float* const* spaces, int64_t next_frame) {
  const auto map = [&](auto function) __attribute__((always_inline)) { apply(instruction, spaces, next_frame, function); };
  const auto [code, size, target_size, target, left, right] = instruction;
  const auto at = [&](Operand operand) { return spaces[operand.space] + operand.offset; };
  switch (code) {
    case COPY: return map([](Floats a, Floats) { return a; });
    case ADD: return map([](Floats a, Floats b) { return a + b; });
    case SUBTRACT: return map([](Floats a, Floats b) { return a - b; });
    case MULTIPLY: return map([](Floats a, Floats b) { return a * b; });
    case DIVIDE: return map([](Floats a, Floats b) { return a / b; });
    case SQUARE_ROOT: return map([](Floats a, Floats) { return square_root(a); });
    case SIGMOID: return map([](Floats a, Floats) { return sigmoid(a); });
    // A NaN in either operand propagates.
    case MINIMUM: return map([](Floats a, Floats b) { return (a < b) | (a != a) ? a : b; });
    case MAXIMUM: return map([](Floats a, Floats b) { return (a > b) | (a != a) ? a : b; });
    case SOFTMAX: return softmax(at(left), size, at(target));
    case TOP_K: return top_k(at(left), size, at(target), target_size);
    case GATHER: return gather(at(left), size, at(right), at(target), target_size);
    case SUM: *at(target) = sum(at(left), size);
  }
}

}  // namespace

extern "C" void tgi_replay(const Stage* stages, int64_t count, float* frames, int64_t frame_size, int64_t tokens,
                           float* constants, int64_t scratch_size, int64_t threads) {
#pragma omp parallel num_threads(threads)
  {
    float* scratch = thread_buffer<Instruction>(scratch_size);
    for (const Stage* stage = stages; stage < stages + count; stage++) {
      const bool follows_arithmetic = stage > stages && stage[-1].kind == ARITHMETIC;
      if (stage->kind == LINEAR) linear(*static_cast<const Linear*>(stage->arguments), tokens, follows_arithmetic);
      else if (stage->kind == ATTENTION) attention(*static_cast<const Attention*>(stage->arguments), tokens);
      else if (stage->kind == LORA) lora(*static_cast<const Lora*>(stage->arguments), tokens);
      else if (stage->kind == GROUPED_LINEAR) grouped_linear(*static_cast<const GroupedLinear*>(stage->arguments), tokens);
      else {
        // Run all the arithmetic between two kernels for one token at a time, while its data is in cache. That
        // includes preparing the input of a linear layer that comes next.
        const bool precedes_linear = stage + 1 < stages + count && stage[1].kind == LINEAR;
#pragma omp for schedule(guided)
        for (int64_t token = 0; token < tokens; token++) {
          float* const spaces[] = {frames + token * frame_size, scratch, constants};
          for (int64_t index = 0; index < stage->count; index++)
            execute(static_cast<const Instruction*>(stage->arguments)[index], spaces, token + 1 < tokens ? frame_size : 0);
          if (precedes_linear) prepare_input(*static_cast<const Linear*>(stage[1].arguments), token);
        }
      }
    }
  }
}

extern "C" int64_t tgi_prepared_stride(const Linear* arguments) { return prepared_stride(*arguments); }

extern "C" void tgi_linear(const Linear* arguments, int64_t tokens, int64_t threads) {
#pragma omp parallel num_threads(threads)
  linear(*arguments, tokens);
}

extern "C" void tgi_grouped_linear(const GroupedLinear* arguments, int64_t tokens, int64_t threads) {
#pragma omp parallel num_threads(threads)
  grouped_linear(*arguments, tokens);
}

extern "C" void tgi_lora(const Lora* arguments, int64_t tokens, int64_t threads) {
#pragma omp parallel num_threads(threads)
  lora(*arguments, tokens);
}

extern "C" void tgi_attention(const Attention* arguments, int64_t tokens, int64_t threads) {
#pragma omp parallel num_threads(threads)
  attention(*arguments, tokens);
}
