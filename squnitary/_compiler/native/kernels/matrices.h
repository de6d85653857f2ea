// The mixed rows of a sum: R = Σ W (A ∘ B) W†, and its cotangents.
//
// A Kronecker product of two matrices costs O(K⁴). If an operand is a vector, W is contracted with
// it first, which leaves O(K³). A Hadamard product costs O(K³) either way.
#pragma once

#include "tiles.h"

namespace squnitary {
namespace {

// Blocks save nothing here after a Kronecker product, whose kernels contract whole axes.
inline bool needs_dense_weight(const Node& node) {
  return node.blocks > 1 && !node.terms[0].is_entrywise();
}

inline Scalars weight_for_matrices(const Block& block, const Node& node) {
  return needs_dense_weight(node) ? block.dense_weight(node) : block.weight(node);
}

// One term of a sum, for the rows that need matrices.
class TermMatrices {
 public:
  // `gradient` is the node's, or null.
  TermMatrices(Block& block, Size index, const Term& term, const Scalars& weight, Scalar* gradient)
      : block_(block),
        node_(block.node(index)),
        value_(block.values[index]),
        term_(term),
        weight_(weight.data() + term.first_column),
        gradient_(gradient == nullptr ? nullptr : gradient + term.first_column),
        nodes_{index, term.left, term.right},
        widths_{block.node(index).width, block.node(term.left).width, block.node(term.right).width},
        strides_{block.node(index).columns, term.is_hadamard ? 1 : widths_[kRight], 1} {}

  void forward(const std::vector<Size>& rows) {
    if (term_.is_entrywise()) {
      for_tiles(rows, widest(), [&](const auto& tile) { forward_entrywise(tile); });
      return;
    }
    for (const Side side : {kLeft, kRight}) {
      for_rows(
          rows, [&](Size row) { return is_pure(side, row); },
          [&](const auto& tile) {
            const auto contracted = contract(side, gather_vectors(block_, nodes_[side], tile));
            add_result(tile, congruence(contracted, matrices(other(side), tile)));
          });
    }
    for_rows(
        rows, [&](Size row) { return !is_pure(kLeft, row) && !is_pure(kRight, row); },
        [&](const auto& tile) {
          add_result(tile, sandwich(arranged(kOutput, kLeft, kRight), widths_[kOutput],
                                    matrices(kLeft, tile), matrices(kRight, tile)));
        });
  }

  void backward(const std::vector<Size>& rows) {
    if (term_.is_entrywise()) {
      for_tiles(rows, widest(), [&](const auto& tile) { backward_entrywise(tile); });
      return;
    }
    for (const Side side : {kLeft, kRight}) {
      backward_beside_vector(side, rows);
      // An operand's cotangent is a sandwich too, of the result's and the other operand's matrix.
      const auto is_wanted = [&](Size row) {
        return wants_matrix(block_, nodes_[side], row) && !is_pure(other(side), row);
      };
      for_rows(rows, is_wanted, [&](const auto& tile) {
        const auto upper = sandwich(arranged(side, kOutput, other(side)), widths_[side],
                                    cotangents(tile), matrices(other(side), tile));
        add_matrix_cotangents(block_, nodes_[side], tile, upper);
      });
    }
    if (gradient_ != nullptr) {
      for_rows(
          rows, [&](Size row) { return !is_pure(kLeft, row) && !is_pure(kRight, row); },
          [&](const auto& tile) { add_sandwich_gradient(tile); });
    }
  }

 private:
  // The axes of the weight.
  enum Side : std::uint8_t { kOutput, kLeft, kRight };

  static Side other(Side side) { return side == kLeft ? kRight : kLeft; }

  [[nodiscard]] Size widest() const { return std::max(widths_[kOutput], widths_[kLeft]); }

  [[nodiscard]] bool is_pure(Side side, Size row) const {
    return block_.values[nodes_[side]].is_pure(row);
  }

  template <class Test>
  static std::vector<Size> select(const std::vector<Size>& rows, const Test& test) {
    std::vector<Size> selected;
    std::copy_if(rows.begin(), rows.end(), std::back_inserter(selected), test);
    return selected;
  }

  template <class Test, class Body>
  void for_rows(const std::vector<Size>& rows, const Test& test, const Body& body) {
    for_tiles(select(rows, test), widths_[kLeft], body);
  }

  // The weight of a Kronecker product as ((first, second), last).
  const Factor<Real>& arranged(Side first, Side second, Side last) {
    Planes<Real>& planes = arranged_[first][second];
    if (planes.data == nullptr) {
      const Buffer<Scalar> entries(widths_[first] * widths_[second] * widths_[last]);
      Scalar* next = entries.data();
      for (Size i = 0; i < widths_[first]; ++i) {
        for (Size j = 0; j < widths_[second]; ++j) {
          const Scalar* source = weight_ + i * strides_[first] + j * strides_[second];
          for (Size k = 0; k < widths_[last]; ++k) {
            *next++ = source[k * strides_[last]];
          }
        }
      }
      planes = planes_of(entries, widths_[last]);
    }
    return planes;
  }

  // The weight of an entrywise product.
  std::vector<Factor<Real>> diagonal_blocks(bool is_transposed) {
    Planes<Real>& planes = arranged_[kOutput][kLeft];
    if (planes.data == nullptr) {
      planes =
          Planes<Real>(weight_, node_.width, term_.columns / node_.blocks, node_.block_columns());
    }
    std::vector<Factor<Real>> blocks;
    for (Size row = 0; row < node_.width; row += node_.block_rows()) {
      const Factor<Real> own = planes.some_rows(row, node_.block_rows());
      blocks.push_back(is_transposed ? own.transposed() : own);
    }
    return blocks;
  }

  // W contracted with one side's vector: (outputs, the other side's units).
  template <class E>
  Planes<E> contract(Side side, const Batch<E>& vectors) {
    return planes_of(applied(arranged(kOutput, other(side), side), vectors.data(), 1, 1),
                     widths_[other(side)]);
  }

  template <class E>
  Batch<E> matrices(Side side, const RowTile<E>& tile) const {
    return gather_matrices(block_, nodes_[side], tile);
  }

  // From the scale of the operands to that of the result.
  template <class E>
  [[nodiscard]] E factor(const RowTile<E>& tile) const {
    const int* left = block_.values[term_.left].exponents.data();
    const int* right = block_.values[term_.right].exponents.data();
    return tile.gather([&](Size row) {
      return power_of_two(2 * (left[row] + right[row] - value_.exponents[row]));
    });
  }

  template <class E>
  void add_result(const RowTile<E>& tile, const Batch<E>& upper) const {
    add_packed<E>(upper.data(), widths_[kOutput], tile.to_write(value_.matrices), factor(tile));
  }

  template <class E>
  Batch<E> cotangents(const RowTile<E>& tile) const {
    return unpack<E>(tile.to_read(value_.matrix_cotangents), widths_[kOutput], factor(tile));
  }

  // Times what each row counts. W and its conjugate add alike to the gradient, hence the 2.
  template <class E>
  Batch<E> weighted_cotangents(const RowTile<E>& tile) const {
    const E weights =
        tile.gather([&](Size row) { return lanes_of(block_.row_weights.data())[row]; });
    return unpack<E>(tile.to_read(value_.matrix_cotangents), widths_[kOutput],
                     factor(tile) * weights * Real(2));
  }

  // Its entry (i, j) is the given one's (order[i], order[j]).
  template <class E>
  Batch<E> reordered(Batch<E> matrix, const std::vector<Size>& order) const {
    const Size width = widths_[kOutput];
    if (node_.blocks == 1) {
      return matrix;
    }
    return rearranged<E>(width, width, [&](Size row, Size column) {
      return matrix[order[row] * width + order[column]];
    });
  }

  template <class E>
  void forward_entrywise(const RowTile<E>& tile) {
    Batch<E> product = matrices(kLeft, tile);
    if (term_.is_hadamard) {
      product = entrywise_product(product, matrices(kRight, tile));
    }
    std::vector<Size> stored_rows(node_.blocks == 1 ? 0 : node_.width);
    for (Size row = 0; row < static_cast<Size>(stored_rows.size()); ++row) {
      stored_rows[node_.unit_of(row)] = row;
    }
    add_result(tile, reordered<E>(congruence(diagonal_blocks(false), product), stored_rows));
  }

  template <class E>
  void backward_entrywise(const RowTile<E>& tile) {
    std::vector<Size> units(node_.blocks == 1 ? 0 : node_.width);
    for (Size row = 0; row < static_cast<Size>(units.size()); ++row) {
      units[row] = node_.unit_of(row);
    }
    const Batch<E> to_product =
        congruence(diagonal_blocks(true), reordered<E>(cotangents(tile), units));
    Batch<E> product;
    if (term_.is_hadamard) {
      const std::array operands{matrices(kLeft, tile), matrices(kRight, tile)};
      add_operand_cotangents(kLeft, tile, entrywise_product(to_product, operands[1]));
      add_operand_cotangents(kRight, tile, entrywise_product(to_product, operands[0]));
      product = gradient_ != nullptr ? entrywise_product(operands[0], operands[1]) : Batch<E>();
    } else {
      add_operand_cotangents(kLeft, tile, to_product);
      product = gradient_ != nullptr ? matrices(kLeft, tile) : Batch<E>();
    }
    if (gradient_ != nullptr) {
      harmless(FE_UNDERFLOW, [&] {
        add_entrywise_gradient(reordered<E>(weighted_cotangents(tile), units), product);
      });
    }
  }

  // G · conj(W) · Mᵀ, for the cotangent G in the order of the stored rows, and the product M.
  template <class E>
  void add_entrywise_gradient(const Batch<E>& to_result, const Batch<E>& product) {
    const Size outputs = node_.width;
    const Size rows = node_.block_rows();
    const Size columns = term_.columns / node_.blocks;
    const std::vector<Factor<Real>> blocks = diagonal_blocks(false);
    const Batch<E> half = node_.blocks == 1
                              ? applied(blocks[0].conjugated(), product.data(), columns, 1)
                              : adjoint_of_product(blocks, product);
    for (Size number = 0; number < node_.blocks; ++number) {
      add_dots(Rows<E>{&to_result[number * rows * outputs], rows, outputs}.planes(),
               Rows<E>{&half[number * columns * outputs], columns, outputs},
               {gradient_ + number * rows * columns, node_.block_columns(), 1});
    }
  }

  template <class E>
  void add_operand_cotangents(Side side, const RowTile<E>& tile, const Batch<E>& upper) {
    add_matrix_cotangents(block_, nodes_[side], tile, upper);
    if (block_.call.goal == Goal::kGradient && block_.values[nodes_[side]].vectors.exists()) {
      pull_to_vectors(side, tile, upper);
    }
  }

  // From the cotangent G of vv† to that of v, which is 2 G v̄.
  template <class E>
  void pull_to_vectors(Side side, const RowTile<E>& tile, const Batch<E>& upper) {
    const Size width = widths_[side];
    const Batch<E> vectors = gather_vectors(block_, nodes_[side], tile);
    const auto pulled = Batch<E>::zeros(width);
    for (Size i = 0; i < width; ++i) {
      for (Size j = 0; j < width; ++j) {
        const Number<E> entry = i <= j ? upper[i * width + j] : conjugate(upper[j * width + i]);
        pulled[i] += entry * conjugate(vectors[j]);
      }
      pulled[i] += pulled[i];
    }
    add_vector_cotangents(block_, nodes_[side], tile, pulled);
  }

  // The rows in which `side` is a vector v, and so R = P M P† for P = W · v.
  void backward_beside_vector(Side side, const std::vector<Size>& all_rows) {
    const Side opposite = other(side);
    const bool is_for_gradient = block_.call.goal == Goal::kGradient;
    const std::vector<Size> rows = select(all_rows, [&](Size row) {
      return is_pure(side, row) && (is_for_gradient || wants_matrix(block_, nodes_[opposite], row));
    });
    const auto count = static_cast<Size>(rows.size());
    const Size entries = widths_[kOutput] * widths_[opposite];
    // The weight's gradient is one product over all these rows, whose factors are collected here.
    const Buffer<Scalar> to_contracted(gradient_ != nullptr ? entries * count : 0);
    const Buffer<Scalar> weighted_vectors(gradient_ != nullptr ? count * widths_[side] : 0);
    Size done = 0;
    for_tiles(rows, widths_[opposite], [&](const auto& tile) {
      const auto vectors = gather_vectors(block_, nodes_[side], tile);
      const auto contracted = contract(side, vectors);
      const auto to_result = cotangents(tile);
      const auto is_wanted = [&](Size row) { return wants_matrix(block_, nodes_[opposite], row); };
      if (std::any_of(tile.rows.begin(), tile.rows.end(), is_wanted)) {
        add_matrix_cotangents(block_, nodes_[opposite], tile,
                              congruence(contracted.transposed(), to_result));
      }
      if (!is_for_gradient) {
        return;
      }
      const auto half = applied(contracted, matrices(opposite, tile).data(), 1, widths_[opposite]);
      for (Size entry = 0; entry < entries; ++entry) {
        half[entry] = scale(conjugate(half[entry]), Real(2));
      }
      const auto pulled =
          applied(planes_of(to_result, widths_[kOutput]), half.data(), 1, widths_[opposite]);
      add_vector_cotangents(
          block_, nodes_[side], tile,
          applied(arranged(kOutput, opposite, side).transposed(), pulled.data(), 1, 1));
      harmless(FE_UNDERFLOW, [&] {
        for (Size own = 0; gradient_ != nullptr && own < tile.count; ++own, ++done) {
          const Real row_weight = lanes_of(block_.row_weights.data())[tile.rows[own]];
          for (Size unit = 0; unit < widths_[side]; ++unit) {
            weighted_vectors[unit * count + done] = scale(lane(vectors[unit], own), row_weight);
          }
          for (Size entry = 0; entry < entries; ++entry) {
            to_contracted[done * entries + entry] = lane(pulled[entry], own);
          }
        }
      });
    });
    if (done > 0) {
      harmless(FE_UNDERFLOW, [&] {
        add_gradient(
            side, kOutput, opposite,
            product(weighted_vectors.data(), to_contracted.data(), widths_[side], count, entries));
      });
    }
  }

  void add_gradient(Side first, Side second, Side last, const Buffer<Scalar>& entries) {
    const Scalar* next = entries.data();
    for (Size i = 0; i < widths_[first]; ++i) {
      for (Size j = 0; j < widths_[second]; ++j) {
        Scalar* target = gradient_ + i * strides_[first] + j * strides_[second];
        for (Size k = 0; k < widths_[last]; ++k) {
          target[k * strides_[last]] += *next++;
        }
      }
    }
  }

  // 2 Σ G[k][k′] A[i][i′] B[j][j′] conj W[k′][i′][j′], a few j at a time.
  template <class E>
  void add_sandwich_gradient(const RowTile<E>& tile) {
    harmless(FE_UNDERFLOW, [&] {
      const auto [outputs, left, right] = widths_;
      const Planes<Vector> a = Rows<E>{matrices(kLeft, tile).data(), left, left}.planes();
      const Batch<E> b = matrices(kRight, tile);
      const Planes<E> to_result = planes_of(weighted_cotangents(tile), outputs);
      const Factor<Real> weight = arranged(kOutput, kLeft, kRight).conjugated();
      const Size step = kLanesOf<E> > 1 ? kPanel : right;
      for (Size first = 0; first < right; first += step) {
        const Size count = std::min(step, right - first);
        const Batch<E> with_b = applied(weight, &b[first * right], count, 1);
        const Batch<E> with_both = applied(to_result, with_b.data(), count, left);
        for (Size j = 0; j < count; ++j) {
          add_dots(a, Rows<E>{&with_both[j * outputs * left], outputs, left},
                   {gradient_ + first + j, strides_[kLeft], strides_[kOutput]});
        }
      }
    });
  }

  Block& block_;
  const Node& node_;
  const Value& value_;
  const Term& term_;
  const Scalar* weight_;
  Scalar* gradient_;
  std::array<Size, 3> nodes_;
  std::array<Size, 3> widths_;
  std::array<Size, 3> strides_;
  std::array<std::array<Planes<Real>, 3>, 3> arranged_;
};

}  // namespace
}  // namespace squnitary
