// Reading the CPU's flags for underflow and overflow. jobs.cc says what follows when one is set.
//
// To a compiler, arithmetic has no side effects. It may move a product past a call that reads or
// clears the flags, or reuse an earlier product whose flag has been cleared since. GCC ignores
// `#pragma STDC FENV_ACCESS`, and a memory barrier alone does not hold values that live in
// registers. So flags are only read and cleared inside the functions here, which are never inlined:
// no arithmetic of a caller can move into them. Their own work reads its operands from memory and
// writes its results there, so barriers hold it in place.
#pragma once

#include <cfenv>

namespace squnitary {
namespace {

constexpr int kOutOfRange = FE_UNDERFLOW | FE_OVERFLOW;

// The compiler moves no read or write of memory past this. It costs no instruction.
inline void barrier() { __asm__ __volatile__("" ::: "memory"); }

// Reading the flags is far cheaper than clearing them.
inline void clear_flags(int ways) {
  if (ways != 0 && std::fetestexcept(ways) != 0) {
    std::feclearexcept(ways);
  }
}

// Whether the work of `stays_in_range` has failed already, and may as well stop.
[[gnu::noinline]] inline bool has_left_range() {
  return SQUNITARY_BITS != 0 && std::fetestexcept(kOutOfRange) != 0;
}

// Runs `work`, and tells whether all its numbers stayed in range, but for harmless ones.
template <class Work>
[[gnu::noinline]] bool stays_in_range(const Work& work) {
  clear_flags(kOutOfRange);
  barrier();
  work();
  barrier();
  return std::fetestexcept(kOutOfRange) == 0;
}

// Runs `work`. If that returns true, leaving the range in these ways counts for nothing in it.
template <class Work>
[[gnu::noinline]] void harmless_if(int ways, const Work& work) {
  // A flag that was set before must stay set.
  const int unset = ways == 0 ? 0 : ways & ~std::fetestexcept(ways);
  barrier();
  const bool is_harmless = work();
  barrier();
  clear_flags(is_harmless ? unset : 0);
}

// Runs `work`, in which leaving the range in these ways counts for nothing.
template <class Work>
void harmless(int ways, const Work& work) {
  harmless_if(ways, [work] {
    work();
    return true;
  });
}

}  // namespace
}  // namespace squnitary
