// Greedy sampling: each row's most likely token, and the log-probabilities of all.
#include <algorithm>
#include <cmath>

#include "vector.h"

namespace {

// The last vector of a row is filled with a logit that no token has.
INLINE Floats load_logits(const float* row, int64_t at, int64_t size) {
  if (at + LANES <= size) return load(row + at);
  Floats values = splat(-INFINITY);
  for (int lane = 0; at + lane < size; lane++) values[lane] = row[at + lane];
  return values;
}

// A NaN among the logits makes every log-probability NaN, and the returned token is still in the vocabulary.
int64_t choose(const float* logits, int64_t size, float* logprobs) {
  Floats maxima = splat(-INFINITY);
  for (int64_t at = 0; at < size; at += LANES) maxima = larger(load_logits(logits, at, size), maxima);
  const float maximum = max_of_lanes(maxima);
  // Summing in parts keeps the rounding error of a large vocabulary as small as that of a small one.
  constexpr int64_t PART = 1024;
  double total = 0;
  for (int64_t start = 0; start < size; start += PART) {
    Floats sums = {};
    for (int64_t at = start; at < std::min(start + PART, size); at += LANES)
      sums += exponential(load_logits(logits, at, size) - maximum);
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
  }
  const float log_total = std::log(total);
  int64_t at = 0;
  for (; at + LANES <= size; at += LANES) store(logprobs + at, load(logits + at) - maximum - log_total);
  for (; at < size; at++) logprobs[at] = logits[at] - maximum - log_total;
  return (std::find(logits, logits + size, maximum) - logits) % size;
}

}  // namespace

extern "C" void tgi_choose_greedily(const float* logits, int64_t stride, int64_t size, int64_t rows, float* logprobs,
                                    int64_t* token_ids, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
  for (int64_t row = 0; row < rows; row++) token_ids[row] = choose(logits + row * stride, size, logprobs + row * size);
}
