// The numbers of one compilation of kernels.cc: real or complex, in float, double or `Wide`.
//
// A `Vector` is one of the CPU's registers. Its lanes usually hold different rows. Code that is a
// template over `E` serves both for a vector of rows and, with `Real`, for a single one.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>

#include "arrays.h"
#include "flags.h"
#include "wide.h"

namespace squnitary {
namespace {  // each compilation has types of its own under the same names

constexpr bool kComplex = SQUNITARY_PARTS == 2;

#if SQUNITARY_BITS == 0
using Real = Wide;
using Vector = Wide;
#else
using Real = std::conditional_t<SQUNITARY_BITS == 32, float, double>;
using Vector = Real __attribute__((vector_size(SQUNITARY_VECTOR_BYTES)));
#endif

template <class E>
constexpr Size kLanesOf = sizeof(E) / sizeof(Real);  // NOLINT(bugprone-sizeof-expression)
constexpr Size kLanes = kLanesOf<Vector>;

#if SQUNITARY_PARTS == 2
template <class E>
struct Number {
  E re;
  E im;

  Number() = default;
  Number(E re, E im) : re(re), im(im) {}
  // Part by part. GCC copies a whole struct in halves of registers, which stalls the next read.
  Number(const Number& other) : re(other.re), im(other.im) {}
  Number& operator=(const Number& other) {  // NOLINT(cert-oop54-cpp)
    re = other.re;
    im = other.im;
    return *this;
  }
};
template <class E>
Number<E> number(E re, E im) {
  return {re, im};
}
template <class E>
E imaginary(const Number<E>& a) {
  return a.im;
}
template <class E, class F>
auto operator*(const Number<E>& a, const Number<F>& b) {
  return number(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re);
}
// sum + a · b, in four fused steps.
template <class E, class F>
Number<E> add_product(const Number<E>& sum, const Number<E>& a, const Number<F>& b) {
  return {sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re};
}
template <class E>
E squared(const Number<E>& a) {
  return a.re * a.re + a.im * a.im;
}
#else
template <class E>
struct Number {
  E re;
};
template <class E>
Number<E> number(E re, E /*im*/) {
  return {re};
}
template <class E>
E imaginary(const Number<E>& /*a*/) {
  return E{};
}
template <class E, class F>
auto operator*(const Number<E>& a, const Number<F>& b) {
  return Number<decltype(a.re * b.re)>{a.re * b.re};
}
template <class E, class F>
Number<E> add_product(const Number<E>& sum, const Number<E>& a, const Number<F>& b) {
  return {sum.re + a.re * b.re};
}
template <class E>
E squared(const Number<E>& a) {
  return a.re * a.re;
}
#endif

using Scalar = Number<Real>;  // laid out as the weights are
using Lanes = Number<Vector>;

template <class E>
Number<E> operator+(const Number<E>& a, const Number<E>& b) {
  return number(a.re + b.re, imaginary(a) + imaginary(b));
}
template <class E>
Number<E> operator-(const Number<E>& a, const Number<E>& b) {
  return number(a.re - b.re, imaginary(a) - imaginary(b));
}
template <class E>
Number<E>& operator+=(Number<E>& a, const Number<E>& b) {
  return a = a + b;
}
template <class E, class F>
Number<E> scale(const Number<E>& a, F factor) {
  return number<E>(a.re * factor, imaginary(a) * factor);
}
template <class E>
Number<E> conjugate(const Number<E>& a) {
  return number(a.re, -imaginary(a));
}

inline Scalar scalar(double re, double im = 0) {
  return number(static_cast<Real>(re), static_cast<Real>(im));
}
inline Scalar read_scalar(const Array& array, Size position) {
  return scalar(array.read(position, 0), array.read(position, 1));
}
inline void write_scalar(const Array& array, Size position, const Scalar& a) {
  array.write(position, static_cast<double>(a.re), static_cast<double>(imaginary(a)));
}

// Whether the entries of the array are `Scalar`s as they lie.
inline bool holds_scalars(const Array& array) {
  return array.is_complex == kComplex && array.entry_bytes() == sizeof(Scalar) &&
         SQUNITARY_BITS != 0;
}

template <class E>
Real* lanes_of(E* values) {
  return reinterpret_cast<Real*>(values);
}
template <class E>
const Real* lanes_of(const E* values) {
  return reinterpret_cast<const Real*>(values);
}

template <class E>
Scalar lane(const Number<E>& a, Size index) {
  const Real* parts = lanes_of(&a) + index;
  return number(parts[0], kComplex ? parts[kLanesOf<E>] : Real{});
}
template <class E>
void set_lane(Number<E>& a, Size index, const Scalar& value) {
  Real* parts = lanes_of(&a) + index;
  parts[0] = value.re;
  if constexpr (kComplex) {
    parts[kLanesOf<E>] = imaginary(value);
  }
}

inline Real sum_of_lanes(Vector values) {
  return std::accumulate(lanes_of(&values), lanes_of(&values) + kLanes, Real{});
}

template <class E>
E larger(E a, E b) {
  return a > b ? a : b;
}

// The larger modulus of the two parts.
template <class E>
E magnitude(const Number<E>& a) {
  const E real = larger(a.re, -a.re);
  return kComplex ? larger(real, larger(imaginary(a), -imaginary(a))) : real;
}

inline Real square_root(Real a) {
  using std::sqrt;
  return sqrt(a);
}

// The range of numbers. See jobs.cc for what follows when it is left.

#if SQUNITARY_BITS == 0
constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
constexpr int kLargestPower = std::numeric_limits<int>::max();
inline int exponent_of(Real size) { return static_cast<int>(size.exponent); }
inline Real unchecked_power_of_two(int power) { return {1, power}; }
#else
using Bits = std::conditional_t<SQUNITARY_BITS == 32, std::uint32_t, std::uint64_t>;
constexpr double kEpsilon = std::numeric_limits<Real>::epsilon();
constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
constexpr int kLargestPower = kBias - 1;

// e with 2^(e−1) ≤ size < 2^e. It is 0 for 0, and for what is not finite.
inline int exponent_of(Real size) {
  Bits bits = 0;
  std::memcpy(&bits, &size, sizeof bits);
  const int biased = static_cast<int>(bits >> kMantissaBits) & (2 * kBias + 1);
  return biased == 0 || biased == 2 * kBias + 1 ? 0 : biased - (kBias - 1);
}

// Zero below the range, and capped above it.
inline Real unchecked_power_of_two(int power) {
  const Bits bits = static_cast<Bits>(std::clamp(power, -kBias, kLargestPower) + kBias)
                    << kMantissaBits;
  Real value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
#endif

// 2^power(i) for each i below `count`. Powers of two rescale exactly.
template <class Power>
void powers_of_two(Size count, Real* __restrict result, const Power& power) {
  int ways = 0;
  for (Size i = 0; i < count; ++i) {
    const int own = power(i);
    ways |= (own < -kLargestPower ? FE_UNDERFLOW : 0) | (own > kLargestPower ? FE_OVERFLOW : 0);
    result[i] = unchecked_power_of_two(own);
  }
  if (ways != 0) {
    std::feraiseexcept(ways);
  }
}

// Whether a sum is so large that nothing which underflowed in it could have changed it.
inline bool outweighs_underflows(Real size) {
  constexpr int kSpareBits = 80;
  return size > unchecked_power_of_two(kSpareBits - kLargestPower);
}

inline Real power_of_two(int power) {
  Real result;
  powers_of_two(1, &result, [power](Size) { return power; });
  return result;
}

// Moving numbers between lanes.

template <class E>
E load(const Real* source) {
  E value;
  std::memcpy(&value, source, sizeof value);
  return value;
}
template <class E>
void store(Real* target, E value) {
  std::memcpy(target, &value, sizeof value);
}

// Only the first `count` lanes touch memory. The others are zero.
inline Vector load_first(const Real* source, Size count) {
  if (count >= kLanes) {
    return load<Vector>(source);
  }
  Vector value{};
  std::copy_n(source, count, lanes_of(&value));
  return value;
}

inline void store_first(Real* target, Vector value, Size count) {
  if (count >= kLanes) {
    store(target, value);
  } else {
    const Vector copy = value;
    std::copy_n(lanes_of(&copy), count, target);
  }
}

// Lane i of the result is lane Pick::of(i) of a followed by b.
template <class Pick, std::size_t... kIndex>
Vector shuffle([[maybe_unused]] Vector a, [[maybe_unused]] Vector b,
               std::index_sequence<kIndex...> /*lanes*/) {
#if SQUNITARY_BITS == 0
  return Pick::of(0) == 0 ? a : b;
#elif defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::of(kIndex)...);
#else
  return __builtin_shuffle(a, b, decltype(a > b){Pick::of(kIndex)...});
#endif
}
template <class Pick>
Vector shuffle(Vector a, Vector b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

// AVX2 moves lanes quickly only within each half of a register, so there the halves go first.
constexpr int kGroup = sizeof(Vector) == 32 ? kLanes / 2 : kLanes;

// In each group of lanes: every other one of a, and then of b.
template <int kFirst>
struct EveryOther {
  static constexpr int of(int i) {
    const int place = 2 * (i % kGroup) + kFirst;
    return i / kGroup * kGroup + place % kGroup + place / kGroup * kLanes;
  }
};
// In each group of lanes: one half of a and of b, in turns.
template <int kHalf>
struct InTurns {
  static constexpr int of(int i) {
    const int place = i % kGroup + kHalf * kGroup;
    return i / kGroup * kGroup + place / 2 + place % 2 * kLanes;
  }
};
// One half of a step of a transposition, which swaps blocks of this many lanes.
template <int kBlock, int kHalf>
struct Blocks {
  static constexpr int of(int i) {
    return ((i & kBlock) == 0 ? i : i - kBlock + kLanes) + Size{kHalf} * kBlock;
  }
};

inline void exchange_groups(Vector& a, Vector& b) {
  if constexpr (kGroup < kLanes) {
    const Vector first = shuffle<Blocks<kGroup, 0>>(a, b);
    b = shuffle<Blocks<kGroup, 1>>(a, b);
    a = first;
  }
}

[[gnu::noinline]] inline void gather_lanes(const Scalar* source, Size count, Lanes& lanes) {
  for (Size i = 0; i < count; ++i) {
    set_lane(lanes, i, source[i]);
  }
}

[[gnu::noinline]] inline void scatter_lanes(Scalar* target, Size count, const Lanes& lanes) {
  for (Size i = 0; i < count; ++i) {
    target[i] = lane(lanes, i);
  }
}

// `count` consecutive scalars as lanes, with zeros after them.
[[gnu::always_inline]] inline Lanes load_lanes(const Scalar* source, Size count = kLanes) {
  if (count < kLanes) {
    Lanes lanes{};
    gather_lanes(source, count, lanes);
    return lanes;
  }
  auto low = load<Vector>(lanes_of(source));
  if constexpr (kComplex) {
    auto high = load<Vector>(lanes_of(source) + kLanes);
    exchange_groups(low, high);
    return number(shuffle<EveryOther<0>>(low, high), shuffle<EveryOther<1>>(low, high));
  }
  return number(low, low);
}

[[gnu::always_inline]] inline void store_lanes(Scalar* target, const Lanes& lanes,
                                               Size count = kLanes) {
  if (count < kLanes) {
    scatter_lanes(target, count, Lanes(lanes));  // a copy, so that `lanes` can stay in registers
  } else if constexpr (kComplex) {
    Vector low = shuffle<InTurns<0>>(lanes.re, imaginary(lanes));
    Vector high = shuffle<InTurns<1>>(lanes.re, imaginary(lanes));
    exchange_groups(low, high);
    store(lanes_of(target), low);
    store(lanes_of(target) + kLanes, high);
  } else {
    store(lanes_of(target), lanes.re);
  }
}

template <class E>
using Square = std::array<E, kLanesOf<E>>;

template <class E, int kBlock = kLanesOf<E> / 2>
[[gnu::always_inline]] inline void transpose(Square<E>& square) {
  if constexpr (kBlock > 0) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kBlock) == 0) {
        const Vector upper = square[i];
        square[i] = shuffle<Blocks<kBlock, 0>>(upper, square[i + kBlock]);
        square[i + kBlock] = shuffle<Blocks<kBlock, 1>>(upper, square[i + kBlock]);
      }
    }
    transpose<E, kBlock / 2>(square);
  }
}

// Lane j of result i is lane i of source j.
inline void transpose_lanes(const Lanes* source, Lanes* result) {
  Square<Vector> real;
  Square<Vector> imaginaries;
  for (Size i = 0; i < kLanes; ++i) {
    real[i] = source[i].re;
    imaginaries[i] = imaginary(source[i]);
  }
  transpose<Vector>(real);
  transpose<Vector>(imaginaries);
  for (Size i = 0; i < kLanes; ++i) {
    result[i] = number(real[i], imaginaries[i]);
  }
}

// Lane i of the result is the sum of the lanes of vector i.
template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline Vector sum_each(Square<Vector>& square) {
  if constexpr (kBlock > 0) {
#pragma GCC unroll 16
    for (int i = 0; i < kBlock; ++i) {
      square[i] = shuffle<Blocks<kBlock, 0>>(square[i], square[i + kBlock]) +
                  shuffle<Blocks<kBlock, 1>>(square[i], square[i + kBlock]);
    }
    return sum_each<kBlock / 2>(square);
  }
  return square[0];
}

}  // namespace
}  // namespace squnitary
