// A block of rows on its way through a circuit: the value of each node, and its cotangent.
//
// In each row a node is pure, pruned or mixed, as its scope is observed, integrated out in full, or
// neither. A pure node is a vector v, and stands for v · 2^exponent. A mixed one is a Hermitian
// matrix R = ∫ ℓℓ†, and stands for R · 4^exponent. A pruned one is the same matrix in every row:
// the identity, or with free weights its Gram matrix.
//
// Cotangents are JAX's: a change dv of a vector changes the answer by Re Σ g · dv, and a change dR
// of a matrix by Σ G ∘ dR. They are those of the root's own row. What a row counts in a gradient
// joins only at the weights, so a row that counts for next to nothing underflows nowhere else.
#pragma once

#include <vector>

#include "call.h"
#include "memory.h"
#include "numbers.h"

namespace squnitary {
namespace {

// A sum's status is the bitwise and of its operands'. The constant 1 has both bits.
enum Status : std::uint8_t { kMixed = 0, kPure = 1, kPruned = 2 };

// A Hermitian matrix is stored as the real one Re R + Im R, whose symmetric part is Re R.
inline Size packed_size(Size width) { return round_up(width * width, kLanes); }

// A packed matrix for each of some rows. They start as zeros.
class Matrices {
 public:
  Matrices() = default;

  template <class Has>
  Matrices(Size rows, Size width, const Has& has_matrix) : slots_(rows), size_(packed_size(width)) {
    int count = 0;
    for (Size row = 0; row < rows; ++row) {
      slots_[row] = has_matrix(row) ? count++ : static_cast<int>(kNone);
    }
    entries_ = Buffer<Real>::zeros(count * size_);
  }

  [[nodiscard]] bool exist() const { return slots_.exists(); }

  [[nodiscard]] Size footprint() const { return slots_.footprint() + entries_.footprint(); }

  // Null for a row that has none.
  [[nodiscard]] Real* of(Size row) const {
    return slots_[row] == kNone ? nullptr : entries_.data() + slots_[row] * size_;
  }

 private:
  Buffer<int> slots_;
  Buffer<Real> entries_;
  Size size_ = 0;
};

// Vectors are [tile][unit], where a tile is one row for each lane. They are zero unless pure.
struct Value {
  Buffer<std::uint8_t> status;
  Buffer<int> exponents;
  Buffer<Lanes> vectors;  // none if no row is pure
  Matrices matrices;
  Buffer<Lanes> cotangents;
  Matrices matrix_cotangents;
  Size times_read = 0;

  [[nodiscard]] bool is_pure(Size row) const { return (status[row] & kPure) != 0; }

  // The memory that a forward pass has left in it.
  [[nodiscard]] Size footprint() const {
    return status.footprint() + exponents.footprint() + vectors.footprint() + matrices.footprint();
  }
};

// What the rows of a block observe of one variable.
struct Observations {
  Buffer<int> states;       // for a one-hot basis: kNone where it is missing
  Buffer<Lanes> functions;  // for any other: [tile][function], and zero where it is missing
  Buffer<int> exponents;    // of the functions
};

// Entries of an array as scalars, which are copied only if the array has another type.
class Scalars {
 public:
  Scalars() = default;

  Scalars(const Array& array, Size position, Size count) {
    if (holds_scalars(array)) {
      data_ = array.as<Scalar>() + position;
      return;
    }
    *this = Scalars(Buffer<Scalar>(count));
    for (Size index = 0; index < count; ++index) {
      copy_[index] = read_scalar(array, position + index);
    }
  }

  explicit Scalars(Buffer<Scalar> own) : data_(own.data()), copy_(std::move(own)) {}

  [[nodiscard]] const Scalar* data() const { return data_; }
  const Scalar& operator[](Size index) const { return data_[index]; }

 private:
  const Scalar* data_ = nullptr;
  Buffer<Scalar> copy_;
};

// `body(place in the stored weight, place in the dense one)` for each entry of a node's blocks.
template <class Body>
void for_block_entries(const Node& node, const Body& body) {
  const Size columns = node.block_columns();
  for (Size row = 0; row < node.width; ++row) {
    const Size first = node.unit_of(row) * node.columns + row / node.block_rows() * columns;
    for (Size column = 0; column < columns; ++column) {
      body(row * columns + column, first + column);
    }
  }
}

enum class Holes : std::uint8_t {
  kNowhere,
  kByEvidence,
  kEverywhere,  // one row in which every node is mixed, which gives the Gram matrices
};

struct Block {
  const Call& call;
  const Job& job;
  const Size* rows;  // their numbers in the call
  Size count;
  Holes holes;
  Block* grams;  // null for unitary weights
  Size tiles = divide_up(count, kLanes);
  Size lanes = tiles * kLanes;  // those past `count` are pure, and zero
  std::vector<Value> values = std::vector<Value>(call.plan.nodes.size());
  std::vector<Observations> drawn;  // by variable, if a sampler's take the place of the evidence
  Buffer<Vector> row_weights;       // what each row counts in a gradient
  Buffer<Vector> limits;            // of the cotangents, if they are clipped
  bool starts_gradient = false;

  Block(const Call& call, const Job& job, const Size* rows, Size count, Holes holes, Block* grams)
      : call(call), job(job), rows(rows), count(count), holes(holes), grams(grams) {
    Value& one = values[kOne];
    one.status = Buffer<std::uint8_t>(lanes);
    std::fill_n(one.status.data(), lanes, kPure | kPruned);
    one.exponents = Buffer<int>::zeros(lanes);
    one.vectors = Buffer<Lanes>(tiles);
    std::fill_n(one.vectors.data(), tiles, number<Vector>(Vector{} + Real(1), Vector{}));
  }

  [[nodiscard]] const Node& node(Size index) const { return call.plan.nodes[index]; }

  // Null for the constant.
  Lanes* cotangents_of(Size index) {
    Buffer<Lanes>& cotangents = values[index].cotangents;
    if (index != kOne && !cotangents.exists()) {
      cotangents = Buffer<Lanes>::zeros(tiles * node(index).width);
    }
    return cotangents.data();
  }

  [[nodiscard]] Scalar unit(Size index, Size row, Size unit) const {
    return lane(values[index].vectors[row / kLanes * node(index).width + unit], row % kLanes);
  }

  // Where the node's weight starts in a stack, or in its gradient.
  [[nodiscard]] Size position(const Array& stack, const Node& node) const {
    const Size member = job.component * call.plan.stacks[node.stack].members + node.member;
    return stack.at(job.instance, member, node.first_row);
  }

  // As it is stored: (width, the columns of a block).
  [[nodiscard]] Scalars weight(const Node& node) const {
    if (node.stack != kNone) {
      const Array& stack = call.stacks[node.stack];
      return {stack, position(stack, node), node.entries()};
    }
    auto identity = Buffer<Scalar>::zeros(node.width * node.width);
    for (Size unit = 0; unit < node.width; ++unit) {
      identity[unit * node.width + unit] = scalar(1);
    }
    return Scalars(std::move(identity));
  }

  // (width, columns).
  [[nodiscard]] Scalars dense_weight(const Node& node) const {
    Scalars blocks = weight(node);
    if (node.blocks == 1) {
      return blocks;
    }
    auto dense = Buffer<Scalar>::zeros(node.width * node.columns);
    for_block_entries(node, [&](Size stored, Size place) { dense[place] = blocks[stored]; });
    return Scalars(std::move(dense));
  }

  // The rows for which a test holds.
  template <class Test>
  [[nodiscard]] std::vector<Size> rows_where(const Test& test) const {
    std::vector<Size> found;
    for (Size row = 0; row < count; ++row) {
      if (test(row)) {
        found.push_back(row);
      }
    }
    return found;
  }
};

}  // namespace
}  // namespace squnitary
