#include "memory.h"

#include <array>
#include <atomic>
#include <new>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace squnitary {
namespace {

constexpr std::align_val_t kAligned{kAlignment};
constexpr Size kKeptByAllThreads = Size{1} << 28;
constexpr Size kLeastKept = Size{1} << 23;  // for each core, which counts above 32 cores
constexpr Size kGrant = Size{1} << 20;

// The sanitisers see an overrun only if each buffer has exactly the size that was asked for.
#ifdef SQUNITARY_SANITISED
constexpr bool kKeepsMemory = false;
#else
constexpr bool kKeepsMemory = true;
#endif

// Sizes are rounded up to one of four steps in each doubling, so that a freed buffer serves again.
struct SizeClass {
  static constexpr int kCount = 4 * 64;
  Size number;
  Size bytes;

  explicit SizeClass(Size wanted) {
    const Size last = std::max(wanted, kAlignment) - 1;
    const Size shift = 61 - __builtin_clzll(last);  // which leaves three bits: 4 to 7
    number = 4 * shift + (last >> shift) % 4;
    bytes = ((last >> shift) + 1) << shift;
  }

  // An aligned block also costs a header, and a gap that is too small for another block.
  [[nodiscard]] Size footprint() const { return bytes + 2 * kAlignment; }
};

// The buffers that one thread has freed. The last one freed is likeliest to be in cache.
//
// More threads than cores may run the kernels, so a share for each would not bound the total. Each
// thread takes its room from a common budget, in grants so that threads seldom meet there.
class Kept {
 public:
  ~Kept() { clear(); }

  void clear() {
    for (auto& buffers : by_class_) {
      for (void* memory : buffers) {
        ::operator delete(memory, kAligned);
      }
      buffers.clear();
    }
    bytes_ = 0;
    set_grant(0);
  }

  // Null if there is none.
  void* take(SizeClass size) {
    std::vector<void*>& buffers = by_class_[size.number];
    if (buffers.empty()) {
      return nullptr;
    }
    void* memory = buffers.back();
    buffers.pop_back();
    bytes_ -= size.footprint();
    if (granted_ - bytes_ > 2 * kGrant) {
      set_grant(round_up(bytes_, kGrant) + kGrant);
    }
    return memory;
  }

  // False if there is no room for it.
  bool put(void* memory, SizeClass size) {
    const Size bytes = bytes_ + size.footprint();
    if (bytes > share_ || (bytes > granted_ && !set_grant(round_up(bytes, kGrant)))) {
      return false;
    }
    by_class_[size.number].push_back(memory);
    bytes_ = bytes;
    return true;
  }

 private:
  // False if the budget does not allow it.
  bool set_grant(Size bytes) {
    const Size change = bytes - granted_;
    const Size total = granted_to_all.fetch_add(change) + change;
    if (change > 0 && total > share_ * cores_) {
      granted_to_all -= change;
      return false;
    }
    granted_ = bytes;
    return true;
  }

  static inline std::atomic<Size> granted_to_all = 0;
  std::array<std::vector<void*>, SizeClass::kCount> by_class_;
  Size cores_ = std::max(std::thread::hardware_concurrency(), 1U);
  Size share_ = std::max(kKeptByAllThreads / cores_, kLeastKept);
  Size bytes_ = 0;
  Size granted_ = 0;
};

thread_local Kept kept_by_thread;

}  // namespace

void* acquire(Size bytes) {
  if (!kKeepsMemory) {
    return ::operator new(bytes, kAligned);
  }
  const SizeClass size(bytes);
  void* memory = kept_by_thread.take(size);
  return memory != nullptr ? memory : ::operator new(size.bytes, kAligned);
}

void release(void* memory, Size bytes) {
  if (!kKeepsMemory || !kept_by_thread.put(memory, SizeClass(bytes))) {
    ::operator delete(memory, kAligned);
  }
}

Size footprint_of(Size bytes) { return SizeClass(bytes).footprint(); }

void return_freed_pages() {
  kept_by_thread.clear();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void prefer_huge_pages([[maybe_unused]] const Array& array) {
#ifdef MADV_HUGEPAGE
  constexpr Size kHugePage = Size{1} << 21;
  const Size to_first_page =
      static_cast<Size>(-reinterpret_cast<std::uintptr_t>(array.data) % kHugePage);
  const Size pages = (array.size() * array.entry_bytes() - to_first_page) / kHugePage;
  if (pages > 1) {
    madvise(array.as<char>() + to_first_page, pages * kHugePage, MADV_HUGEPAGE);  // only advice
  }
#endif
}

}  // namespace squnitary
