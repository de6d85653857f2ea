// One node's step of a sweep over a block: up from its operands, and back down to them.
#pragma once

#include "integrals.h"
#include "matrices.h"
#include "vectors.h"

namespace squnitary {
namespace {

inline void find_status(Block& block, Size index) {
  const Node& node = block.node(index);
  Value& value = block.values[index];
  value.status = Buffer<std::uint8_t>(block.lanes);
  std::uint8_t* status = value.status.data();
  std::fill_n(status, block.lanes, kPure);
  if (block.holes == Holes::kNowhere) {
    return;
  }
  std::fill_n(status, block.count, kPure | kPruned);
  for (const Size operand : node.operands) {
    const std::uint8_t* own = block.values[operand].status.data();
    for (Size row = 0, count = block.count; row < count; ++row) {
      status[row] &= own[row];
    }
  }
  for (Size row = 0; node.is_input() && row < block.count; ++row) {
    if (block.holes == Holes::kEverywhere) {
      status[row] = kMixed;
    } else if (std::isnan(value_at(block, node.variable, row))) {
      status[row] = is_free(block, node.variable, row) ? kPruned : kMixed;
    } else {
      status[row] = kPure;
    }
  }
}

// A sum starts at the scale of its largest term.
inline void find_exponents(Block& block, Size index) {
  int* own = block.values[index].exponents.data();
  for (const Term& term : block.node(index).terms) {
    const int* left = block.values[term.left].exponents.data();
    const int* right = block.values[term.right].exponents.data();
    const bool is_first = term.first_column == 0;
    for (Size row = 0, lanes = block.lanes; row < lanes; ++row) {
      own[row] = is_first ? left[row] + right[row] : std::max(own[row], left[row] + right[row]);
    }
  }
}

// One term of a sum often trails the others by more than the range. It may underflow, as long as
// `size(row, unit)` shows that the others leave no unit small.
template <class Compute, class SizeOf>
void add_terms(const Block& block, Size index, Status status, const Compute& compute,
               const SizeOf& size) {
  const Node& node = block.node(index);
  const bool has_several = node.terms.size() > 1;
  harmless_if(has_several ? FE_UNDERFLOW : 0, [&] {
    compute();
    for (Size row = 0; has_several && row < block.count; ++row) {
      for (Size unit = 0; block.values[index].status[row] == status && unit < node.width; ++unit) {
        if (!outweighs_underflows(size(row, unit))) {
          return false;
        }
      }
    }
    return true;
  });
}

inline void forward_matrices(Block& block, Size index) {
  const Node& node = block.node(index);
  Value& value = block.values[index];
  const int pruned = block.grams != nullptr ? block.grams->values[index].exponents[0] : 0;
  for (Size row = 0; row < block.count; ++row) {
    value.exponents[row] = value.status[row] == kPruned ? pruned : value.exponents[row];
  }
  const auto is_mixed = [&value](Size row) { return value.status[row] == kMixed; };
  const std::vector<Size> rows = block.rows_where(is_mixed);
  if (rows.empty()) {
    return;
  }
  value.matrices = Matrices(block.count, node.width, is_mixed);
  if (node.is_input()) {
    forward_input_matrices(block, index, rows);
  } else {
    const Scalars weight = weight_for_matrices(block, node);
    const auto compute = [&] {
      for (const Term& term : node.terms) {
        TermMatrices(block, index, term, weight, nullptr).forward(rows);
      }
    };
    add_terms(block, index, kMixed, compute, [&](Size row, Size unit) {
      return value.matrices.of(row)[unit * node.width + unit];
    });
  }
  normalise_matrices(value, node.width, rows);
}

inline void forward(Block& block, Size index) {
  const Node& node = block.node(index);
  Value& value = block.values[index];
  find_status(block, index);
  value.exponents = Buffer<int>::zeros(block.lanes);
  find_exponents(block, index);
  if (std::any_of(value.status.data(), value.status.data() + block.count,
                  [](auto own) { return (own & kPure) != 0; })) {
    value.vectors = Buffer<Lanes>(block.tiles * node.width);
    const Scalars weight = block.weight(node);
    if (!node.is_input()) {
      add_terms(
          block, index, kPure, [&] { forward_sum_vectors(block, index, weight); },
          [&](Size row, Size unit) { return magnitude(block.unit(index, row, unit)); });
    } else if (block.drawn.empty()) {
      forward_input_vectors(block, index, observe(block, node.variable), weight);
    } else {
      forward_input_vectors(block, index, block.drawn[node.variable], weight);
    }
    normalise_vectors(block, value, node.width);
  }
  if (block.holes != Holes::kNowhere) {
    forward_matrices(block, index);
  }
}

// Free the operands that no later node reads.
inline void release_operands(Block& block, Size index, bool inputs_only) {
  for (const Size operand : block.node(index).operands) {
    const Node& node = block.node(operand);
    if (++block.values[operand].times_read == node.readers && (node.is_input() || !inputs_only)) {
      block.values[operand] = Value();
    }
  }
}

// An input of complete rows is cheaper to look up again than to keep.
inline void restore(Block& block, Size index) {
  if (!block.values[index].status.exists()) {
    forward(block, index);
  }
}

// Where a block adds to the gradient of one weight. Blocks take turns, in order.
class Gradient {
 public:
  Gradient(const Block& block, const Node& node) {
    if (block.call.goal != Goal::kGradient || node.stack == kNone) {
      return;
    }
    array_ = &block.call.gradients[node.stack];
    position_ = block.position(*array_, node);
    if (block.starts_gradient) {
      array_->clear(position_, node.entries());
    }
    if (!holds_scalars(*array_)) {
      own_ = Buffer<Scalar>::zeros(node.entries());
    }
  }

  Gradient(const Gradient&) = delete;
  Gradient& operator=(const Gradient&) = delete;

  ~Gradient() {
    if (own_.exists()) {
      harmless(kOutOfRange, [&] {
        for (Size entry = 0; entry < own_.size(); ++entry) {
          const Scalar sum = own_[entry] + read_scalar(*array_, position_ + entry);
          array_->write_finite(position_ + entry, static_cast<double>(sum.re),
                               static_cast<double>(imaginary(sum)));
        }
      });
    }
  }

  // Null if none is wanted.
  [[nodiscard]] Scalar* data() const {
    return array_ == nullptr || own_.exists() ? own_.data() : array_->as<Scalar>() + position_;
  }

 private:
  const Array* array_ = nullptr;
  Size position_ = 0;
  Buffer<Scalar> own_;
};

// All pruned rows share the node's Gram matrix, whose own sweep takes their cotangents further.
inline void add_gram_cotangent(Block& block, Size index) {
  harmless(FE_UNDERFLOW, [&] {
    const Value& value = block.values[index];
    Real* total = matrix_cotangents_of(*block.grams, index).of(0);
    for (const Size row :
         block.rows_where([&](Size row) { return value.status[row] == kPruned; })) {
      const Real* own = value.matrix_cotangents.of(row);
      const Real weight = lanes_of(block.row_weights.data())[row];
      for (Size entry = 0; entry < packed_size(block.node(index).width); ++entry) {
        total[entry] += weight * own[entry];
      }
    }
  });
}

inline void backward_matrices(Block& block, Size index, Scalar* gradient) {
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  const bool is_for_gradient = block.call.goal == Goal::kGradient;
  if (is_for_gradient && block.grams != nullptr) {
    add_gram_cotangent(block, index);
  }
  const std::vector<Size> rows = block.rows_where([&](Size row) {
    return is_for_gradient ? value.status[row] == kMixed : wants_matrix(block, index, row);
  });
  if (rows.empty()) {
    return;
  }
  if (!node.is_input()) {
    const Scalars weight = weight_for_matrices(block, node);
    const bool is_expanded = gradient != nullptr && needs_dense_weight(node);
    const auto dense = Buffer<Scalar>::zeros(is_expanded ? node.width * node.columns : 0);
    for (const Term& term : node.terms) {
      TermMatrices(block, index, term, weight, is_expanded ? dense.data() : gradient)
          .backward(rows);
    }
    if (is_expanded) {
      for_block_entries(node, [&](Size stored, Size place) { gradient[stored] += dense[place]; });
    }
  } else if (gradient != nullptr) {
    add_integral_gradient(block, index, rows, gradient);
  }
}

inline void backward(Block& block, Size index) {
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  for (const Size operand : node.operands) {
    restore(block, operand);
  }
  const Gradient gradient(block, node);
  // Below a term that trails, the cotangents are as small, and so is what they add to a gradient.
  const bool may_trail = block.call.plan.has_forks && block.call.goal == Goal::kGradient;
  harmless(may_trail ? FE_UNDERFLOW : 0, [&] {
    if (value.cotangents.exists() && !node.is_input()) {
      backward_sum_vectors(block, index, gradient.data());
    } else if (value.cotangents.exists() && gradient.data() != nullptr) {
      add_input_gradient(block, index, gradient.data());
    }
    if (value.matrix_cotangents.exist()) {
      backward_matrices(block, index, gradient.data());
    }
  });
}

}  // namespace
}  // namespace squnitary
