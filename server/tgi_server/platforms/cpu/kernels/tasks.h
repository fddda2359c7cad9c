// Shares a kernel's work among the threads of a parallel region.
#pragma once

#include <omp.h>

#include <cstdint>

// Calls body with each task from 0 to count, and then waits for all threads. A thread takes a run of adjacent
// tasks at a time, which is half of its share of what is left. OpenMP's guided schedule hands out the whole
// share, so all the others would wait for a thread that has been slowed.
template <class Body>
inline void for_each_task(int64_t count, Body body) {
  const int64_t parts = 2 * omp_get_num_threads();
  const auto end_of_run = [&](int64_t first) { return first + (count - first + parts - 1) / parts; };
  int64_t runs = 0, passed = 0, first = 0;
  for (int64_t task = 0; task < count; task = end_of_run(task)) runs++;
#pragma omp for schedule(monotonic : dynamic)
  for (int64_t run = 0; run < runs; run++) {
    for (; passed < run; passed++) first = end_of_run(first);
    for (int64_t task = first, end = end_of_run(first); task < end; task++) body(task);
  }
}
