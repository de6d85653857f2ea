// The mixed rows of an input: R = E (∫ φφ†) E† over what the evidence allows, or E Oᵀ E†.
#pragma once

#include "evidence.h"
#include "tiles.h"

namespace squnitary {
namespace {

// R = 4^exponent · weighted · values†, where both are (width, points).
class Integrand {
 public:
  Integrand(const Block& block, const Node& node)
      : block_(block),
        node_(node),
        weight_(block.weight(node)),
        values_(weight_.data()),
        weighted_(values_) {}

  // Gives whether this row's differs from that of the row before. If so, `weigh` must follow.
  bool move_to(Size row) {
    const bool is_first = points_ == 0;
    if (!is_first && has_shared_grid(block_, node_.variable)) {
      return false;
    }
    points_ = node_.columns;
    if (block_.holes != Holes::kEverywhere && !has_operator(block_, node_.variable)) {
      evaluate_on_grid(row, is_first);
    }
    return true;
  }

  // Apply the row's evidence. Only here may soft evidence underflow without harm.
  void weigh(Size row) {
    if (block_.holes == Holes::kEverywhere) {
      return;
    }
    if (has_operator(block_, node_.variable)) {
      const auto matrix =
          operator_matrix(block_, block_.call.evidence.operators, node_.variable, row);
      own_weighted_ = product(values_, transposed(matrix.data(), points_, points_).data(),
                              node_.width, points_, points_);
    } else {
      weigh_on_grid(row);
    }
    weighted_ = own_weighted_.data();
  }

  [[nodiscard]] int exponent() const { return grid_.exponent; }

  [[nodiscard]] Buffer<Scalar> matrix() const {
    const Planes<Vector> values = Rows<Real>{values_, node_.width, points_}.planes();
    if (weighted_ == values_) {
      return hermitian_product(values, values);
    }
    return hermitian_product(Rows<Real>{weighted_, node_.width, points_}.planes(), values);
  }

  // Whether no state whose weight underflowed could have changed this `matrix()`. No entry of it
  // counts for more than the diagonal entries of its row and column.
  [[nodiscard]] bool is_accurate(const Buffer<Scalar>& matrix) const {
    const Real largest = largest_magnitude(values_, node_.width * points_);
    for (Size unit = 0; unit < node_.width; ++unit) {
      if (!outweighs_lost_states(matrix[unit * node_.width + unit].re, largest)) {
        return false;
      }
    }
    return true;
  }

  // Adds G · conj(weighted), taken back from the points to the basis.
  void add_gradient(const Batch<Real>& cotangent, Scalar* gradient) const {
    // G is Hermitian, so G · conj(weighted) is the conjugate of Gᵀ · weighted.
    Buffer<Scalar> pulled =
        applied(planes_of(cotangent, node_.width).transposed(), weighted_, 1, points_);
    if (grid_.functions.data() != nullptr) {
      const Planes<Real> planes = planes_of(pulled, points_);
      pulled = applied(planes.conjugated(), grid_.functions.data(), 1, node_.columns);
    }
    const Real sign = grid_.functions.data() != nullptr ? 1 : -1;
    for (Size first = 0; first < pulled.size(); first += kLanes) {
      const Size count = pulled.size() - first;
      store_lanes(
          gradient + first,
          load_lanes(gradient + first, count) + with_sign(load_lanes(&pulled[first], count), sign),
          count);
    }
  }

  // R is linear in each state's weight, with the coefficient f f†. So the derivative by that weight
  // is fᵀ G f̄, which is half of that form of `cotangent`, 2G.
  void add_evidence_gradient(const Batch<Real>& cotangent, Size row) const {
    const Array& sums = block_.call.by_allowed;
    const Size entry = entry_of(block_, block_.call.evidence.allowed_at, node_.variable);
    Grid slopes = whole_grid(block_, node_.variable, row);
    restrict_states(block_, node_.variable, row, slopes, false);
    const Buffer<Scalar> pulled =
        applied(planes_of(cotangent, node_.width).transposed(), values_, 1, points_);
    for (Size state = 0; state < std::min(points_, sums.shape[2]); ++state) {
      Scalar form{};
      for (Size place = state; place < pulled.size(); place += points_) {
        form = add_product(form, values_[place], conjugate(pulled[place]));
      }
      const Size position = sums.at(block_.job.instance, entry, state, block_.rows[row]);
      const auto slope = static_cast<double>(form.re * slopes.weights[state] * Real(0.5));
      sums.write_finite(position, sums.read(position) + slope);
    }
  }

 private:
  void evaluate_on_grid(Size row, bool is_first) {
    grid_ = whole_grid(block_, node_.variable, row);
    points_ = grid_.points;
    if (grid_.functions.data() != nullptr &&
        (is_first || !has_shared_functions(block_, node_.variable))) {
      const auto by_function = transposed(grid_.functions.data(), points_, node_.columns);
      own_values_ =
          product(weight_.data(), by_function.data(), node_.width, node_.columns, points_);
      values_ = own_values_.data();
    }
  }

  void weigh_on_grid(Size row) {
    restrict_states(block_, node_.variable, row, grid_);
    own_weighted_ = Buffer<Scalar>(node_.width * points_);
    for (Size unit = 0; unit < node_.width; ++unit) {
      for (Size point = 0; point < points_; ++point) {
        own_weighted_[unit * points_ + point] =
            scale(values_[unit * points_ + point], grid_.weights[point]);
      }
    }
  }

  const Block& block_;
  const Node& node_;
  Scalars weight_;
  Grid grid_;
  Size points_ = 0;
  const Scalar* values_;
  const Scalar* weighted_;
  Buffer<Scalar> own_values_;
  Buffer<Scalar> own_weighted_;
};

inline void forward_input_matrices(Block& block, Size index, const std::vector<Size>& rows) {
  const Node& node = block.node(index);
  Value& value = block.values[index];
  Integrand integrand(block, node);
  Buffer<Scalar> matrix;
  const bool is_soft = has_soft_evidence(block, node.variable) && block.holes != Holes::kEverywhere;
  for (const Size row : rows) {
    if (integrand.move_to(row)) {
      harmless_if(is_soft ? FE_UNDERFLOW : 0, [&] {
        integrand.weigh(row);
        matrix = integrand.matrix();
        return is_soft && integrand.is_accurate(matrix);
      });
    }
    add_packed<Real>(matrix.data(), node.width, {value.matrices.of(row)});
    value.exponents[row] = integrand.exponent();
  }
}

inline void add_integral_gradient(Block& block, Size index, const std::vector<Size>& rows,
                                  Scalar* gradient) {
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  Integrand integrand(block, node);
  const bool is_soft = has_soft_evidence(block, node.variable);
  for (const Size row : rows) {
    if (integrand.move_to(row)) {
      // The forward pass has judged these underflows already.
      harmless(is_soft ? FE_UNDERFLOW : 0, [&] { integrand.weigh(row); });
    }
    const Real factor = power_of_two(2 * (integrand.exponent() - value.exponents[row]));
    harmless(FE_UNDERFLOW, [&] {
      const Real weight = Real(2) * factor * lanes_of(block.row_weights.data())[row];
      const auto cotangent = unpack<Real>({value.matrix_cotangents.of(row)}, node.width, weight);
      integrand.add_gradient(cotangent, gradient);
      if (is_soft && block.call.by_allowed.is_given() && block.holes == Holes::kByEvidence &&
          !has_operator(block, node.variable)) {
        integrand.add_evidence_gradient(cotangent, row);
      }
    });
  }
}

}  // namespace
}  // namespace squnitary
