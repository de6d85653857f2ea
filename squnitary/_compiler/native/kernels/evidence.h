// What the evidence says of one variable: its values, and what it allows where it is missing.
#pragma once

#include "block.h"

namespace squnitary {
namespace {

inline double value_at(const Block& block, Size variable, Size row) {
  const Array& values = block.call.evidence.values;
  return values.read(values.at(block.job.instance, variable, block.rows[row]));
}

inline bool is_free(const Block& block, Size variable, Size row) {
  const Array& free = block.call.evidence.free;
  return free.as<std::uint8_t>()[free.at(block.job.instance, variable, block.rows[row])] != 0;
}

// The state that each lane observes. Traced data is unchecked, so anything else gives kNone.
template <class Stored>
void read_states(const Block& block, Size variable, int* states) {
  const Array& values = block.call.evidence.values;
  const Stored* own = values.as<Stored>() + values.at(block.job.instance, variable);
  const Size stride = values.last_stride();
  const auto count = static_cast<double>(block.call.plan.variables[variable].states);
  for (Size row = 0; row < block.count; ++row) {
    const double value = own[block.rows[row] * stride];
    states[row] = static_cast<int>(value >= 0 && value < count ? value : kNone);
  }
  std::fill(states + block.count, states + block.lanes, kNone);
}

inline void set_functions(Observations& known, Size row, const Scalar* functions, Size size) {
  Lanes* target = known.functions.data() + row / kLanes * size;
  for (Size function = 0; function < size; ++function) {
    set_lane(target[function], row % kLanes, functions[function]);
  }
}

inline Observations observe(const Block& block, Size variable) {
  const Variable& basis = block.call.plan.variables[variable];
  Observations known{Buffer<int>(block.lanes), {}, Buffer<int>::zeros(block.lanes)};
  if (block.call.evidence.values.type == Type::kFloat) {
    read_states<float>(block, variable, known.states.data());
  } else {
    read_states<double>(block, variable, known.states.data());
  }
  if (basis.table == kNone) {
    return known;
  }
  const Table& table = block.call.evidence.tables[basis.table];
  known.functions = Buffer<Lanes>::zeros(block.tiles * basis.size);
  for (Size row = 0; row < block.count; ++row) {
    const Size column = basis.states > 0 ? known.states[row] : block.rows[row];
    if (column != kNone) {
      const Size position = table.functions.at(block.job.instance, basis.entry, column);
      set_functions(known, row, Scalars(table.functions, position, basis.size).data(), basis.size);
      const Size place = table.exponents.at(block.job.instance, basis.entry, column);
      known.exponents[row] = table.exponents.as<std::int32_t>()[place];
    }
  }
  return known;
}

inline Size entry_of(const Block& block, const Array& places, Size variable) {
  return places.is_given() ? places.as<std::int32_t>()[places.at(block.job.instance, variable)] : 0;
}

inline bool has_operator(const Block& block, Size variable) {
  return entry_of(block, block.call.evidence.operators_at, variable) > 0;
}

inline bool has_soft_evidence(const Block& block, Size variable) {
  return entry_of(block, block.call.evidence.allowed_at, variable) > 0;
}

// Soft evidence may span any range, so some states' weights underflow. Each multiplies the square
// of an amplitude of at most `largest`. This tells whether they were negligible beside `mass`.
inline bool outweighs_lost_states(Real mass, Real largest) {
  const Real bound = larger(largest, Real(1));
  return outweighs_underflows(mass / bound / bound);
}

inline Real largest_magnitude(const Scalar* values, Size count) {
  Vector largest{};
  for (Size first = 0; first < count; first += kLanes) {
    largest = larger(largest, magnitude(load_lanes(values + first, count - first)));
  }
  return std::accumulate(lanes_of(&largest), lanes_of(&largest) + kLanes, Real{}, larger<Real>);
}

// The variable's operator or its root, (size, size). Past the end of the table it is zero.
inline Buffer<Scalar> operator_matrix(const Block& block, const Array& table, Size variable,
                                      Size row) {
  const Size size = block.call.plan.variables[variable].size;
  const Size entry = entry_of(block, block.call.evidence.operators_at, variable);
  auto matrix = Buffer<Scalar>::zeros(size * size);
  for (Size m = 0; m < std::min(size, table.shape[3]); ++m) {
    for (Size n = 0; n < std::min(size, table.shape[4]); ++n) {
      const auto part = [&](Size number) {
        return table.read(table.at(block.job.instance, entry, number, m, n, block.rows[row]));
      };
      matrix[m * size + n] = scalar(part(0), table.shape[2] == 2 ? part(1) : 0);
    }
  }
  return matrix;
}

// A quadrature over what one row allows: ∫ φφ† = 4^exponent Σ weight · f f†.
struct Grid {
  Size points = 0;
  Scalars functions;  // (points, size); none for a one-hot basis
  Buffer<Real> weights;
  int exponent = 0;
};

inline bool is_shared(const Array& array, std::size_t row_axis) {
  return !array.is_given() || array.shape[row_axis] == 1;
}

inline bool has_shared_functions(const Block& block, Size variable) {
  const Size table = block.call.plan.variables[variable].table;
  return table == kNone || is_shared(block.call.evidence.tables[table].grid_functions, 2);
}

// Whether all rows have the same grid and the same operator.
inline bool has_shared_grid(const Block& block, Size variable) {
  const Evidence& evidence = block.call.evidence;
  return is_shared(evidence.lower, 2) && is_shared(evidence.upper, 2) &&
         (!has_soft_evidence(block, variable) || is_shared(evidence.allowed, 3)) &&
         (!has_operator(block, variable) || is_shared(evidence.operators, 5));
}

// A continuous grid comes with its bounds. A discrete one gets them here, and its soft evidence.
// Without `with_mantissas` each state gets the derivative of its weight by its entry of `allowed`.
inline void restrict_states(const Block& block, Size variable, Size row, Grid& grid,
                            bool with_mantissas = true) {
  if (block.call.plan.variables[variable].states <= 0) {
    return;
  }
  const Evidence& evidence = block.call.evidence;
  const Size instance = block.job.instance;
  if (evidence.lower.is_given()) {
    const double lower =
        evidence.lower.read(evidence.lower.at(instance, variable, block.rows[row]));
    const double upper =
        evidence.upper.read(evidence.upper.at(instance, variable, block.rows[row]));
    for (int state = 0; state < grid.points; ++state) {
      grid.weights[state] = state >= lower && state <= upper ? grid.weights[state] : Real{};
    }
  }
  const Size entry = entry_of(block, evidence.allowed_at, variable);
  const Array& allowed = evidence.allowed;
  if (entry == 0) {
    return;
  }
  const Size states = std::min(grid.points, allowed.shape[2]);
  const Size first = allowed.at(instance, entry, 0, block.rows[row]);
  const Size stride = allowed.shape[3];
  for (Size state = 0; with_mantissas && state < states; ++state) {
    grid.weights[state] *= static_cast<Real>(allowed.read(first + state * stride));
  }
  if (evidence.allowed_exponents.is_given()) {
    const std::int32_t* exponents = evidence.allowed_exponents.as<std::int32_t>() + first;
    const Buffer<Real> factors(states);
    powers_of_two(states, factors.data(), [&](Size state) { return exponents[state * stride]; });
    for (Size state = 0; state < states; ++state) {
      grid.weights[state] *= factors[state];
    }
  }
}

// Before `restrict_states`.
inline Grid whole_grid(const Block& block, Size variable, Size row) {
  const Variable& basis = block.call.plan.variables[variable];
  Grid grid;
  if (basis.table == kNone) {
    grid.points = basis.states;
    grid.weights = Buffer<Real>(grid.points);
    std::fill_n(grid.weights.data(), grid.points, Real(1));
  } else {
    const Table& table = block.call.evidence.tables[basis.table];
    require(table.grid_functions.is_given(), "a variable is integrated, but has no grid");
    const auto start = [&](const Array& array) {
      return array.at(block.job.instance, basis.entry, block.rows[row]);
    };
    grid.points = table.grid_functions.shape[3];
    grid.functions =
        Scalars(table.grid_functions, start(table.grid_functions), grid.points * basis.size);
    grid.exponent = table.grid_exponents.as<std::int32_t>()[start(table.grid_exponents)];
    grid.weights = Buffer<Real>(grid.points);
    const Size first = start(table.grid_weights);
    for (Size point = 0; point < grid.points; ++point) {
      grid.weights[point] = static_cast<Real>(table.grid_weights.read(first + point));
    }
  }
  return grid;
}

inline Grid grid_of(const Block& block, Size variable, Size row) {
  Grid grid = whole_grid(block, variable, row);
  restrict_states(block, variable, row, grid);
  return grid;
}

}  // namespace
}  // namespace squnitary
