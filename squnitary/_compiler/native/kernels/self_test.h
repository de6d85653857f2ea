// A test, as the library loads, that this CPU and this build report what leaves the range.
//
// An emulator may keep no flags, and options such as -ffast-math may change what is computed. The
// kernels would then give wrong answers in silence, so library.py uses the portable program.
#pragma once

#include "flags.h"
#include "numbers.h"

namespace squnitary {
namespace {

// Null if all is well, and otherwise what went wrong.
inline const char* self_test() {
#if SQUNITARY_BITS != 0  // `Wide` has no range to leave
  // Volatile, so that the compiler cannot do the arithmetic itself, nor drop it.
  const volatile Real least = std::numeric_limits<Real>::min();
  const volatile Real most = std::numeric_limits<Real>::max();
  volatile Vector result{};
  const auto square = [](Real value) { return (Vector{} + value) * value; };
  const auto underflow = [&] { result = square(least); };
  if (stays_in_range(underflow) || stays_in_range([&] { result = square(most); })) {
    return "an underflow or an overflow sets no flag";
  }
  if (stays_in_range([&] { result = Vector{} + power_of_two(2 * kLargestPower); })) {
    return "a flag cannot be raised";
  }
  if (!stays_in_range([&] { harmless(FE_UNDERFLOW, underflow); })) {
    return "a flag cannot be cleared";
  }
  // A compiler would like to put this product off until it is used.
  const auto underflow_before = [&] {
    const Vector product = square(least);
    harmless(FE_UNDERFLOW, [&] { result = product; });
  };
  // And here to compute it only once.
  const auto underflow_after = [&] {
    const Real value = least;
    harmless(FE_UNDERFLOW, [&] { result = square(value); });
    result = square(value);
  };
  if (stays_in_range(underflow_before) || stays_in_range(underflow_after)) {
    return "the compiler has moved arithmetic past a test of the flags";
  }
#endif
  return nullptr;
}

}  // namespace
}  // namespace squnitary
