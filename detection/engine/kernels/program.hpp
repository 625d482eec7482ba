// A network for one input shape, as phases of independent tasks, and the threads that run them.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <vector>

#include "buffer.hpp"
#include "thread_pool.hpp"
#include "view.hpp"

namespace yolometer {

struct Scratch {
  float* own;     // this thread's, for one task
  float* shared;  // all threads', from one phase to the next
};

// All tasks of a phase end before any task of the next begins.
struct Phase {
  Index tasks;
  std::function<void(Index task, Scratch)> run;
  Index own_floats = 0, shared_floats = 0;
  const bool* is_needed = nullptr;  // if there is one, an earlier phase sets it

  bool is_skipped() const { return is_needed && !*is_needed; }
};

// Part `index` of `total` items that are cut into `parts` nearly equal parts.
struct Share {
  Index first, end;

  Share(Index index, Index parts, Index total)
      : first(total * index / parts), end(total * (index + 1) / parts) {}
  int count() const { return static_cast<int>(end - first); }
};

// Threads and scratch memory, for one program at a time.
class Team {
 public:
  explicit Team(int threads) : threads_(threads), pool_(threads - 1) {
    require(threads >= 1, "a team needs a thread");
  }

  int threads() const { return threads_; }

  // Runs the phases on this thread alone, and returns the seconds that each of their tasks took.
  std::vector<std::vector<double>> time_tasks(const std::vector<Phase>& phases) {
    using Clock = std::chrono::steady_clock;
    reserve(phases);
    std::vector<std::vector<double>> seconds;
    for (const Phase& phase : phases) {
      if (phase.is_skipped()) continue;
      std::vector<double>& own = seconds.emplace_back(phase.tasks);
      for (Index task = 0; task < phase.tasks; ++task) {
        const auto start = Clock::now();
        phase.run(task, {own_.data(), shared_.data()});
        own[task] = std::chrono::duration<double>(Clock::now() - start).count();
      }
    }
    return seconds;
  }

  void run(const std::vector<Phase>& phases) {
    reserve(phases);
    Run run{*this, phases, std::vector<Counter>(phases.size() * (threads_ + 1))};
    pool_.run([](void* self) { static_cast<Run*>(self)->work(); }, &run);
  }

 private:
  void reserve(const std::vector<Phase>& phases) {
    for (const Phase& phase : phases) {
      own_floats_ = std::max(own_floats_, round_up(phase.own_floats, kLineFloats));
      if (shared_.size() < phase.shared_floats) shared_ = Buffer(phase.shared_floats);
    }
    if (own_.size() < own_floats_ * threads_) own_ = Buffer(own_floats_ * threads_);
  }

  struct alignas(64) Counter {
    std::atomic<Index> value{0};
  };

  struct Run {
    Team& team;
    const std::vector<Phase>& phases;
    std::vector<Counter> counters;  // per phase: tasks taken from each thread's share, tasks done
    std::atomic<int> joined{0};

    // A thread starts on its own share, whose input it mostly wrote itself, and then helps with
    // the others'. It waits for tasks and not for threads, so a late one holds nobody up.
    void work() {
      const int threads = team.threads_, me = joined++;
      const Scratch scratch{team.own_.data() + me * team.own_floats_, team.shared_.data()};
      Counter* taken = counters.data();
      for (const Phase& phase : phases) {
        if (phase.is_skipped()) continue;
        Index finished = 0;
        for (int turn = 0; turn < threads; ++turn) {
          const int owner = (me + turn) % threads;
          const Share share(owner, threads, phase.tasks);
          for (Index task; (task = share.first + taken[owner].value++) < share.end; ++finished) {
            phase.run(task, scratch);
          }
        }
        std::atomic<Index>& done = taken[threads].value;
        done += finished;
        for (int spins = 0; done < phase.tasks; ++spins) relax(spins);
        taken += threads + 1;
      }
    }
  };

  int threads_;
  ThreadPool pool_;
  Index own_floats_ = 0;
  Buffer own_, shared_;
};

// Of one core's second-level cache.
inline Index cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0)
    return std::min<Index>(size, 2 << 20);
#endif
  return 512 << 10;
}

// Layers add their phases here. They and the views that they were given must outlive it.
struct Program {
  int threads;  // the work is cut for this many, though any number can run it
  std::vector<Phase> phases;

  // How many blocks of at most `most` to cut `items` into, so that the threads get equally many.
  Index blocks(Index items, Index most) const {
    const Index needed = ceil_div(items, most);
    return needed < threads ? needed : std::min(round_up(needed, threads), items);
  }

  // The same, but with up to four blocks for each thread while each holds at least `least`.
  Index blocks(Index items, Index most, Index least) const {
    const Index each = threads > 1 ? std::min<Index>(items / least / threads, 4) : 0;
    return std::max(blocks(items, most), each * threads);
  }
};

}  // namespace yolometer
