// A real number with the precision of a double and an exponent that never runs out.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace squnitary {

// mantissa · 2^exponent, where the mantissa is 0, not finite, or has a modulus in [0.5, 1).
struct Wide {
  // A double's bits are its sign, its biased exponent, and its fraction.
  static constexpr int kFractionBits = 52;
  static constexpr std::int64_t kAllOnes = 0x7ff;  // the biased exponent of what is not finite
  static constexpr std::int64_t kBiasOfHalf = 1022;

  double mantissa;
  std::int64_t exponent;

  Wide() = default;
  Wide(double value) : Wide(value, 0) {}  // NOLINT(google-explicit-constructor)

  [[gnu::always_inline]] Wide(double value, std::int64_t power) : mantissa(value), exponent(0) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    const auto biased = static_cast<std::int64_t>(bits >> kFractionBits) & kAllOnes;
    if (biased != 0 && biased != kAllOnes) {  // as `frexp` does, in a fraction of its time
      bits += static_cast<std::uint64_t>(kBiasOfHalf - biased) << kFractionBits;
      std::memcpy(&mantissa, &bits, sizeof bits);
      exponent = power + biased - kBiasOfHalf;
    } else if (value != 0 && biased == 0) {
      *this = of_subnormal(value, power);
    }
  }

  [[gnu::noinline]] static Wide of_subnormal(double value, std::int64_t power) {
    int own = 0;
    const double mantissa = std::frexp(value, &own);
    return {mantissa, power + own};
  }

  explicit operator double() const { return scaled(0); }

  // This number over 2^power.
  [[nodiscard]] double scaled(std::int64_t power) const {
    constexpr std::int64_t kBeyondDoubles = 4096;
    const std::int64_t shift = std::clamp(exponent - power, -kBeyondDoubles, kBeyondDoubles);
    return std::ldexp(mantissa, static_cast<int>(shift));
  }
};

// 2^−gap. It stays above zero, so that what is not finite stays so; a term that trails further is
// lost in the rounding either way.
inline double shrinking(std::int64_t gap) {
  constexpr std::int64_t kNegligible = 600;
  const std::int64_t biased = Wide::kBiasOfHalf + 1 - std::clamp<std::int64_t>(gap, 0, kNegligible);
  const auto bits = static_cast<std::uint64_t>(biased) << Wide::kFractionBits;
  double factor = 0;
  std::memcpy(&factor, &bits, sizeof bits);
  return factor;
}

[[gnu::noinline]] inline Wide operator+(Wide a, Wide b) {
  if (a.mantissa == 0 || b.mantissa == 0) {  // a zero's exponent says nothing
    return a.mantissa == 0 ? b : a;
  }
  const std::int64_t top = std::max(a.exponent, b.exponent);
  return {a.mantissa * shrinking(top - a.exponent) + b.mantissa * shrinking(top - b.exponent), top};
}

[[gnu::noinline]] inline Wide operator*(Wide a, Wide b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}

inline Wide operator/(Wide a, Wide b) { return {a.mantissa / b.mantissa, a.exponent - b.exponent}; }

inline Wide operator-(Wide a) {
  a.mantissa = -a.mantissa;
  return a;
}

inline Wide operator-(Wide a, Wide b) { return a + -b; }
inline Wide& operator+=(Wide& a, Wide b) { return a = a + b; }
inline Wide& operator*=(Wide& a, Wide b) { return a = a * b; }
inline bool operator>(Wide a, Wide b) { return (a - b).mantissa > 0; }

inline Wide sqrt(Wide a) {
  const std::int64_t half = a.exponent / 2;
  return {std::sqrt(a.scaled(2 * half)), half};
}

}  // namespace squnitary
