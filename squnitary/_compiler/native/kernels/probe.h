// A quick test of whether a matrix W still has orthonormal rows, in one pass over it.
//
// Let u combine the first half of the rows with the probe's coefficients, and v the second half.
// If WW† = I, then |u|² and |v|² are the squared lengths of the probe's halves, and u ⊥ v.
#pragma once

#include <array>

#include "call.h"
#include "memory.h"
#include "numbers.h"

namespace squnitary {
namespace {

// Σ coefficients[k] · matrix[k], over the rows from `first` up to `last`.
inline Buffer<Lanes> combine_rows(const Scalar* matrix, Size columns, const Scalar* coefficients,
                                  Size first, Size last) {
  auto combined = Buffer<Lanes>::zeros(divide_up(columns, kLanes));
  Lanes* sums = combined.data();
  for (Size row = first; row < last; ++row) {
    const Scalar coefficient = coefficients[row];
    const Scalar* entries = matrix + row * columns;
    for (Size column = 0, tile = 0; column < columns; column += kLanes, ++tile) {
      sums[tile] =
          add_product(sums[tile], load_lanes(entries + column, columns - column), coefficient);
    }
  }
  return combined;
}

// Re Σ a · conj(b). Short runs are added in lanes, and their sums by Kahan's method, so that
// rounding does not grow with the length and look like drift.
inline double real_inner_product(const Buffer<Lanes>& a, const Buffer<Lanes>& b) {
  constexpr Size kRun = 8;
  double total = 0;
  double lost = 0;
  for (Size first = 0; first < a.size(); first += kRun) {
    Vector sum{};
    for (Size tile = first; tile < std::min(first + kRun, a.size()); ++tile) {
      sum += (a[tile] * conjugate(b[tile])).re;
    }
    const double term = static_cast<double>(sum_of_lanes(sum)) + lost;
    const double next = total + term;
    lost = term - (next - total);
    total = next;
  }
  return total;
}

// |u|², |v|² and Re Σ u · conj(v), for the matrix at `position` in a stack.
inline std::array<double, 3> probe(const Array& coefficients, const Array& stack, Size position) {
  const Size rows = stack.shape[2];
  const Size columns = stack.shape[3];
  const Scalar* matrix = stack.as<Scalar>() + position;
  const auto u = combine_rows(matrix, columns, coefficients.as<Scalar>(), 0, rows / 2);
  const auto v = combine_rows(matrix, columns, coefficients.as<Scalar>(), rows / 2, rows);
  return {real_inner_product(u, u), real_inner_product(v, v), real_inner_product(u, v)};
}

}  // namespace
}  // namespace squnitary
