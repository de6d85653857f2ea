// A circuit as the kernels see it. native/plan.py writes the numbers that are read here.
#pragma once

#include <vector>

#include "arrays.h"

namespace squnitary {

constexpr Size kNone = -1;
constexpr Size kOne = 0;  // the node that holds the constant 1

struct Stack {
  Size members;  // of one component
  Size rows;
  Size columns;
};

struct Variable {
  Size states;  // 0 for a continuous variable
  Size size;    // of its basis
  Size table;   // of its basis's functions; kNone for a one-hot basis
  Size entry;   // its place among the variables that have that table
};

// The product of two nodes, which some columns of a sum's weight multiply.
struct Term {
  bool is_hadamard;
  Size left;
  Size right;
  Size first_column;
  Size columns;

  // Whether the product of its operands' matrices is no larger than the left one.
  [[nodiscard]] bool is_entrywise() const { return is_hadamard || right == kOne; }
};

struct Range {
  Size first;
  Size count;
};

// Units of a Kronecker product's operands, and the only rows of the weight that read them.
struct Sector {
  Range left;
  Range right;
  Range rows;
};

// An input layer, or a sum of terms.
//
// The weight of a sum of one term may be block-diagonal. Its blocks are then consecutive members of
// the stack. Each reads whole units of the left operand, and row r of block b is unit r · blocks +
// b.
struct Node {
  Size width = 1;
  Size columns = 0;
  Size blocks = 1;
  Size variable = kNone;
  Size stack = kNone;  // with none, the weight is the identity
  Size member = 0;
  Size first_row = 0;
  std::vector<Term> terms;
  std::vector<Size> operands;
  std::vector<Size> witnesses;
  std::vector<Sector> sectors;  // if there are any, the weight is zero outside them
  Size readers = 0;
  Size first_unit = 0;    // an input's place among the slopes
  Size first_square = 0;  // an input's place among the environments

  [[nodiscard]] bool is_input() const { return variable != kNone; }
  [[nodiscard]] Size block_rows() const { return width / blocks; }
  [[nodiscard]] Size block_columns() const { return columns / blocks; }
  [[nodiscard]] Size entries() const { return width * block_columns(); }  // of the stored weight

  // The unit that a row of the stored weight gives.
  [[nodiscard]] Size unit_of(Size row) const {
    return row % block_rows() * blocks + row / block_rows();
  }
};

// Nodes that one task computes, operands first. The pieces form a tree, whose root comes last.
struct Piece {
  std::vector<Size> nodes;
  Size parent = kNone;
};

struct Plan {
  std::vector<Stack> stacks;
  std::vector<Variable> variables;
  std::vector<Node> nodes;  // operands first
  Size tables = 0;
  Size input_units = 0;
  Size input_squares = 0;
  std::uint64_t hash = 0;
  bool is_tree = true;
  bool has_forks = false;  // sums of several terms
  double work = 0;         // about the multiply-adds for one complete row

  // Throws unless every index in the numbers is in range, and all widths fit together.
  Plan(const std::int64_t* numbers, Size count);

  [[nodiscard]] Size root() const { return static_cast<Size>(nodes.size()) - 1; }

  // Pieces of at least this much work. Those of a tree can run side by side.
  [[nodiscard]] std::vector<Piece> cut(double least_work) const;

  // How many threads these pieces keep busy.
  [[nodiscard]] double parallelism(const std::vector<Piece>& pieces) const;
};

}  // namespace squnitary
