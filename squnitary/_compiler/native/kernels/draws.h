// Drawing one variable from |cᵀφ(x)|², for coefficients c that differ from row to row.
#pragma once

#include "evidence.h"
#include "products.h"

namespace squnitary {
namespace {

using Total = std::conditional_t<SQUNITARY_BITS == 0, Wide, double>;

struct Picked {
  Size index = kNone;  // kNone if there is no mass
  Total rest{};        // how far into that mass the level lies
};

template <class Mass>
Picked scan(const Mass* masses, Size count, Total rest) {
  Picked picked;
  for (Size index = 0; index < count; ++index) {
    const auto mass = static_cast<Total>(masses[index]);
    if (mass > Total{}) {
      picked = {index, rest};  // rounding may carry the level past the last mass
      if (mass > rest) {
        break;
      }
      rest = rest - mass;
    }
  }
  return picked;
}

// The first mass at which the running sum passes `level` of the total. Runs keep the sums short.
inline Picked pick(const Real* masses, Size count, double level) {
  constexpr Size kRun = 16;
  const auto groups = Buffer<Total>::zeros(divide_up(count, kRun));
  Total total{};
  for (Size group = 0; group < groups.size(); ++group) {
    Total sum{};
    for (Size index = group * kRun; index < std::min(count, (group + 1) * kRun); ++index) {
      sum += static_cast<Total>(masses[index]);
    }
    groups[group] = sum;
    total += sum;
  }
  const Picked group = scan(groups.data(), groups.size(), total * Total(level));
  if (group.index == kNone) {
    return group;
  }
  const Size first = group.index * kRun;
  const Picked within = scan(masses + first, std::min(kRun, count - first), group.rest);
  return {first + within.index, within.rest};
}

// A uniform number stands for the cell above it, so 0 does not pick the first mass, however small.
inline double level_of(const Block& block, Size number, Size row) {
  const Array& noise = block.call.noise;
  require(number < noise.shape[1], "the sampler has too few random numbers");
  const double cell = noise.type == Type::kFloat ? 0x1p-23 : 0x1p-52;
  return noise.read(noise.at(block.job.instance, number, block.rows[row])) + cell / 2;
}

// The polynomials that interpolate at the nodes of a panel, [−1, 1], as Legendre series.
class Panel {
 public:
  explicit Panel(const Options& options)
      : size_(static_cast<Size>(options.panel_nodes.size())),
        series_(size_ * size_),
        legendre_(size_ + 1) {
    for (Size node = 0; node < size_; ++node) {
      evaluate(options.panel_nodes[node]);
      for (Size degree = 0; degree < size_; ++degree) {
        series_[node * size_ + degree] = (static_cast<double>(degree) + 0.5) * legendre_[degree];
      }
    }
  }

  [[nodiscard]] Size size() const { return size_; }

  // The point below which lies `level` of a density with these masses at the nodes, which sum to 1.
  double quantile(const std::vector<double>& masses, double level) {
    std::vector<double> integrals(size_);  // of the density, by P(n + 1) − P(n − 1)
    for (Size degree = 0; degree < size_; ++degree) {
      for (Size node = 0; node < size_; ++node) {
        integrals[degree] += masses[node] * series_[node * size_ + degree];
      }
      integrals[degree] /= static_cast<double>(2 * degree + 1);
    }
    double point = 0;
    for (int bit = 1; bit <= -std::ilogb(kEpsilon); ++bit) {
      const double step = std::ldexp(1.0, -bit);
      evaluate(point);
      double below = integrals[0] * (point + 1);
      for (Size degree = 1; degree < size_; ++degree) {
        below += integrals[degree] * (legendre_[degree + 1] - legendre_[degree - 1]);
      }
      point += below < level ? step : -step;
    }
    return point;
  }

  // What each node's value, times its weight in the rule, adds to the interpolant at the point.
  std::vector<double> interpolation(double point) {
    evaluate(point);
    std::vector<double> shares(size_);
    for (Size node = 0; node < size_; ++node) {
      for (Size degree = 0; degree < size_; ++degree) {
        shares[node] += series_[node * size_ + degree] * legendre_[degree];
      }
    }
    return shares;
  }

 private:
  void evaluate(double point) {
    legendre_[0] = 1;
    legendre_[1] = point;
    for (Size degree = 1; degree < size_; ++degree) {
      const double ratio = static_cast<double>(degree) / static_cast<double>(degree + 1);
      const double product = point * legendre_[degree];
      legendre_[degree + 1] = product + ratio * (product - legendre_[degree - 1]);
    }
  }

  Size size_;
  std::vector<double> series_;  // (nodes, degrees)
  std::vector<double> legendre_;
};

// Draws into `block.drawn`, and into the call's result.
class Drawer {
 public:
  explicit Drawer(Block& block) : block_(block), panel_(block.call) {}

  // `coefficients` is (rows, size).
  void draw(Size variable, const Size* rows, Size count, Scalar* coefficients, Size noise) {
    const bool is_soft = has_soft_evidence(block_, variable) && !has_operator(block_, variable);
    harmless_if(is_soft ? FE_UNDERFLOW : 0,
                [&] { return draw_rows(variable, rows, count, coefficients, noise, is_soft); });
  }

 private:
  // Gives whether `is_soft`, and no state whose weight underflowed could have changed a draw.
  bool draw_rows(Size variable, const Size* rows, Size count, Scalar* coefficients, Size noise,
                 bool is_soft) {
    bool is_accurate = is_soft;
    const Size size = block_.call.plan.variables[variable].size;
    const bool is_measured = has_operator(block_, variable);
    const bool is_alike = has_shared_grid(block_, variable);
    const Size step = has_shared_functions(block_, variable) && !is_measured ? count : 1;
    Grid grid = grid_of(block_, variable, rows[0]);
    const Buffer<Real> masses(round_up(grid.points, kLanes));
    Buffer<Scalar> on_grid;
    for (Size own = 0; own < count; ++own) {
      if (!is_alike) {
        grid = grid_of(block_, variable, rows[own]);
      }
      Scalar* amplitudes = coefficients + own * size;
      Buffer<Scalar> root;
      if (is_measured) {  // the functions are then √Oᵀ φ
        root = operator_matrix(block_, block_.call.evidence.roots, variable, rows[own]);
        std::copy_n(product(root.data(), amplitudes, size, size, 1).data(), size, amplitudes);
      }
      if (grid.functions.data() != nullptr) {
        if (own % step == 0) {
          on_grid = product(amplitudes, transposed(grid.functions.data(), grid.points, size).data(),
                            step, size, grid.points);
        }
        amplitudes = &on_grid[own % step * grid.points];
      }
      for (Size point = 0; point < grid.points; ++point) {
        masses[point] = squared(amplitudes[point]) * grid.weights[point];
      }
      const Picked picked = pick(masses.data(), grid.points, level_of(block_, noise, rows[own]));
      if (picked.index != kNone) {
        record(variable, rows[own], grid, masses.data(), picked, root);
      }
      is_accurate =
          is_accurate && picked.index != kNone &&
          outweighs_lost_states(masses[picked.index], largest_magnitude(amplitudes, grid.points));
    }
    return is_accurate;
  }

  void record(Size variable, Size row, const Grid& grid, const Real* masses, Picked picked,
              const Buffer<Scalar>& root) {
    const Call& call = block_.call;
    const Variable& basis = call.plan.variables[variable];
    Observations& known = block_.drawn[variable];
    auto value = static_cast<double>(picked.index);
    known.states[row] = static_cast<int>(picked.index);
    if (basis.table != kNone || root.exists()) {
      // A factor common to the variable's functions changes no later draw, so their scale is free.
      auto functions = Buffer<Scalar>::zeros(basis.size);
      if (basis.table == kNone) {
        functions[picked.index] = scalar(1);
      } else if (basis.states > 0) {
        std::copy_n(&grid.functions[picked.index * basis.size], basis.size, functions.data());
      } else {
        value = within_panel(basis, row, grid, masses, picked, functions.data());
      }
      if (root.exists()) {
        functions = product(functions.data(), root.data(), 1, basis.size, basis.size);
      }
      if (!known.functions.exists()) {
        known.functions = Buffer<Lanes>::zeros(block_.tiles * basis.size);
      }
      set_functions(known, row, functions.data(), basis.size);
    }
    harmless(kOutOfRange, [&] {
      call.drawn.write(call.drawn.at(block_.job.instance, variable, block_.rows[row]), value);
    });
  }

  // The value inside the picked point's panel. It also gives the functions there.
  double within_panel(const Variable& basis, Size row, const Grid& grid, const Real* masses,
                      Picked picked, Scalar* functions) {
    const Size panel = picked.index / panel_.size();
    const Size first = panel * panel_.size();
    Total total{};
    Real heaviest{};
    for (Size point = first; point < first + panel_.size(); ++point) {
      total += static_cast<Total>(masses[point]);
      picked.rest += point < picked.index ? static_cast<Total>(masses[point]) : Total{};
      heaviest = larger(heaviest, grid.weights[point]);
    }
    std::vector<double> shares(panel_.size());
    for (Size node = 0; node < panel_.size(); ++node) {
      shares[node] = static_cast<double>(static_cast<Total>(masses[first + node]) / total);
    }
    const double point = panel_.quantile(shares, static_cast<double>(picked.rest / total));
    shares = panel_.interpolation(point);
    for (Size node = 0; node < panel_.size(); ++node) {
      // A point's weight holds the square of its functions' own scale, beside that of the rule.
      const Real own_scale = square_root(grid.weights[first + node] / heaviest);
      const Real share =
          static_cast<Real>(shares[node] * std::sqrt(block_.call.panel_weights[node])) * own_scale;
      for (Size function = 0; function < basis.size; ++function) {
        functions[function] += scale(grid.functions[(first + node) * basis.size + function], share);
      }
    }
    const Array& edges = block_.call.evidence.tables[basis.table].edges;
    const Size position = edges.at(block_.job.instance, basis.entry, block_.rows[row], panel);
    const double low = edges.read(position);
    const double high = edges.read(position + 1);
    return std::min(low + (high - low) * (point + 1) / 2, high);
  }

  Block& block_;
  Panel panel_;
};

}  // namespace
}  // namespace squnitary
