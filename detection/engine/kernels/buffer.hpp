// Aligned memory for packed weights and scratch space.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "simd.hpp"

namespace yolometer {

// Floats that start out as zero.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size) : size_(size) {
    constexpr Index kHugePage = 2 << 20;
    const Index bytes = 4 * std::max<Index>(size, 1);
    void* memory = nullptr;
    if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : 64, bytes)) throw std::bad_alloc();
    data_.reset(static_cast<float*>(memory));
#ifdef MADV_HUGEPAGE
    // Weights are streamed once per image: with small pages, every 4 kB would miss the TLB.
    if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
    std::memset(memory, 0, bytes);
  }

  float* data() const { return data_.get(); }
  Index size() const { return size_; }

 private:
  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };
  std::unique_ptr<float, Free> data_;
  Index size_ = 0;
};

}  // namespace yolometer
