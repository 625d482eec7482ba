// Threads that sleep between jobs, so that they take nothing from whatever runs in between.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.hpp"

namespace yolometer {

// One step of a short wait, the `spins`th.
inline void relax(int spins) {
  if (spins > 2000) return std::this_thread::yield();  // the awaited thread may need this core
#if defined(__SSE__)
  _mm_pause();
#endif
}

// Its threads start with the first job, and again in the child of a fork.
class ThreadPool {
 public:
  using Job = void (*)(void*);

  explicit ThreadPool(int helpers) : helpers_(helpers) {}
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool() { reset_after_fork(); }

  // Runs `job` on this thread, and on each helper that wakes before that has finished.
  void run(Job job, void* argument) {
    if (helpers_ == 0) return job(argument);
    reset_after_fork();
    if (!crew_) crew_ = std::make_unique<Crew>(helpers_);
    crew_->offer(job, argument, helpers_);
    job(argument);
    crew_->offer(nullptr, nullptr, 0);
    for (int spins = 0; crew_->working > 0; ++spins) relax(spins);
  }

 private:
  struct Crew {
    const pid_t process = getpid();
    std::mutex mutex;
    std::condition_variable wake;
    Job job = nullptr;
    void* argument = nullptr;
    int places = 0;  // that are still open in the job. Negative to end the threads
    std::atomic<int> working{0};
    std::vector<std::thread> threads;

    explicit Crew(int count) {
      try {
        while (Index(threads.size()) < count) threads.emplace_back([this] { serve(); });
      } catch (const std::exception&) {
        // Fewer threads do the same work.
      }
    }
    ~Crew() {
      offer(nullptr, nullptr, -1);
      for (std::thread& thread : threads) thread.join();
    }

    void offer(Job next, void* its_argument, int its_places) {
      {
        const std::lock_guard lock(mutex);
        job = next, argument = its_argument, places = its_places;
      }
      if (its_places) wake.notify_all();
    }

    void serve() {
      for (;;) {
        std::unique_lock lock(mutex);
        wake.wait(lock, [this] { return places != 0; });
        if (places < 0) return;
        --places, ++working;
        const auto [own_job, own_argument] = std::pair{job, argument};
        lock.unlock();
        own_job(own_argument);
        --working;
      }
    }
  };

  // The parent's threads cannot be joined, and one of them may hold the mutex.
  void reset_after_fork() {
    if (crew_ && crew_->process != getpid()) static_cast<void>(crew_.release());
  }

  int helpers_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace yolometer
