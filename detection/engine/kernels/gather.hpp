// Any rearrangement of dense arrays, as a table of evenly spaced runs of floats to copy.
#pragma once

#include "program.hpp"

namespace yolometer {

// An array that may lie elsewhere each time that a program runs.
struct Source {
  const float* data;
  Index size;
};

struct Run {
  std::int32_t source, from, from_step, to, to_step, count;
};

inline void copy_run(const Run& run, const float* __restrict from, float* __restrict to) {
  const Index from_step = run.from_step, to_step = run.to_step;
  const int count = run.count;
  if (from_step == 1 && to_step == 1) {
    return for_each_vector(count, [&](int i, auto lanes) INLINE_LAMBDA {
      store(to + i, load(from + i, lanes), lanes);
    });
  }
  UNROLL for (int i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
}

// The runs are copied in about their order, which should be one that suits the cache.
inline void add_gather(Program& program, std::vector<const Source*> sources, std::vector<Run> runs,
                       float* output, Index size) {
  constexpr Index kTaskCost = 16 << 10, kCostOfRun = 16;  // in floats
  const auto is_within = [](Index first, Index step, Index count, Index limit) {
    const Index last = first + step * (count - 1);
    return count >= 1 && std::min(first, last) >= 0 && std::max(first, last) < limit;
  };
  std::vector<std::size_t> starts;  // of the tasks, then their end
  Index cost = kTaskCost;
  for (const Run& run : runs) {
    require(run.source >= 0 && run.source < Index(sources.size()) &&
                is_within(run.from, run.from_step, run.count, sources[run.source]->size) &&
                is_within(run.to, run.to_step, run.count, size),
            "a run lies outside its array");
    if (cost >= kTaskCost) starts.push_back(&run - runs.data()), cost = 0;
    cost += run.count + kCostOfRun;
  }
  const Index tasks = starts.size();
  starts.push_back(runs.size());
  auto copy = [output, sources = std::move(sources), runs = std::move(runs),
               starts = std::move(starts)](Index task, Scratch) {
    for (std::size_t i = starts[task]; i < starts[task + 1]; ++i) {
      const Run& run = runs[i];
      copy_run(run, sources[run.source]->data + run.from, output + run.to);
    }
  };
  program.phases.push_back({tasks, std::move(copy)});
}

}  // namespace yolometer
