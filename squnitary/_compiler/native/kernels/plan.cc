#include "plan.h"

#include <algorithm>
#include <string_view>

namespace squnitary {
namespace {

constexpr Size kLargest = (Size{1} << 31) - 1;  // so that no product of two overflows

class Reader {
 public:
  Reader(const std::int64_t* numbers, Size count) : next_(numbers), end_(numbers + count) {}

  Size read(Size least, Size most = kLargest) {
    require(next_ != end_, "the plan ends early");
    require(least <= *next_ && *next_ <= most, "the plan holds a number that is out of range");
    return *next_++;
  }

  // The length of a list whose items follow.
  Size read_count(Size least) { return read(least, end_ - next_); }

 private:
  const std::int64_t* next_;
  const std::int64_t* end_;
};

Variable read_variable(Reader& reader, Size tables) {
  const Variable variable{reader.read(0), reader.read(1), reader.read(kNone, tables - 1),
                          reader.read(0)};
  require(variable.table != kNone || variable.states == variable.size,
          "a one-hot basis needs a function for each state");
  return variable;
}

// Some of this many units.
Range read_range(Reader& reader, Size units) {
  const Size first = reader.read(0, units - 1);
  return {first, reader.read(1, units - first)};
}

void read_terms(Reader& reader, Plan& plan, Node& node) {
  const Size count = reader.read_count(1);
  for (Size number = 0; number < count; ++number) {
    Term term{reader.read(0, 1) == 1, reader.read(0, plan.root()), reader.read(0, plan.root()),
              node.columns, 0};
    const Size left = plan.nodes[term.left].width;
    const Size right = plan.nodes[term.right].width;
    require(!term.is_hadamard || left == right, "a Hadamard product needs equal widths");
    term.columns = term.is_hadamard ? left : left * right;
    node.columns += term.columns;
    require(node.columns <= kLargest, "a sum has too many columns");
    node.terms.push_back(term);
    for (const Size operand : {term.left, term.right}) {
      if (operand != kOne) {
        node.operands.push_back(operand);
        plan.is_tree &= ++plan.nodes[operand].readers == 1;
      }
    }
  }
  plan.has_forks |= count > 1;
  for (Size witnesses = reader.read_count(0); witnesses > 0; --witnesses) {
    node.witnesses.push_back(reader.read(0, static_cast<Size>(plan.variables.size()) - 1));
  }
  node.blocks = reader.read(1, count == 1 && node.stack != kNone ? node.width : 1);
  require(node.width % node.blocks == 0 && plan.nodes[node.terms[0].left].width % node.blocks == 0,
          "a sum's blocks must divide its units and those of its left operand");
  const Term& term = node.terms[0];
  for (Size sectors = reader.read_count(0); sectors > 0; --sectors) {
    require(count == 1 && node.blocks == 1 && !term.is_hadamard, "sectors need one plain product");
    node.sectors.push_back({read_range(reader, plan.nodes[term.left].width),
                            read_range(reader, plan.nodes[term.right].width),
                            read_range(reader, node.width)});
  }
}

Node read_node(Reader& reader, Plan& plan) {
  Node node;
  node.width = reader.read(1);
  node.variable = reader.read(kNone, static_cast<Size>(plan.variables.size()) - 1);
  node.stack = reader.read(kNone, static_cast<Size>(plan.stacks.size()) - 1);
  if (node.is_input()) {
    node.columns = plan.variables[node.variable].size;
    node.first_unit = reader.read(0, plan.input_units - node.width);
    node.first_square = reader.read(0, plan.input_squares - node.width * node.width);
  } else {
    read_terms(reader, plan, node);
  }
  if (node.stack == kNone) {
    require(!node.is_input() && node.width == node.columns, "an identity must be a square sum");
    return node;
  }
  const Stack& stack = plan.stacks[node.stack];
  node.member = reader.read(0, stack.members - node.blocks);
  node.first_row = reader.read(0, stack.rows - node.block_rows());
  require(node.block_columns() == stack.columns &&
              (node.blocks == 1 || node.block_rows() == stack.rows),
          "a node does not fit its stack");
  return node;
}

double work_of(const Node& node) {
  constexpr double kPassesOverUnits = 8;  // a lookup, or a rescaling, in multiply-adds
  const double columns = node.is_input() ? 0 : static_cast<double>(node.block_columns());
  return static_cast<double>(node.width) * (columns + kPassesOverUnits);
}

}  // namespace

Plan::Plan(const std::int64_t* numbers, Size count) {
  const std::string_view bytes(reinterpret_cast<const char*>(numbers), count * sizeof *numbers);
  hash = std::hash<std::string_view>()(bytes);
  Reader reader(numbers, count);
  tables = reader.read(0);
  input_units = reader.read(1);
  input_squares = reader.read(1, kLargest * kLargest);
  for (Size left = reader.read_count(1); left > 0; --left) {
    stacks.push_back({reader.read(1), reader.read(1), reader.read(1)});
  }
  for (Size left = reader.read_count(1); left > 0; --left) {
    variables.push_back(read_variable(reader, tables));
  }
  nodes.emplace_back();
  for (Size left = reader.read_count(1); left > 0; --left) {
    nodes.push_back(read_node(reader, *this));
    work += work_of(nodes.back());
  }
  require(nodes.back().width == 1, "the root must have one unit");
  for (Size node = kOne + 1; node < root(); ++node) {
    require(nodes[node].readers > 0, "a node does not feed the root");
  }
}

std::vector<Piece> Plan::cut(double least_work) const {
  // In a tree a node follows its operands. Otherwise it follows whichever node comes before it.
  std::vector<Size> follower(nodes.size(), kNone);
  for (Size node = kOne + 1; node <= root(); ++node) {
    for (const Size earlier : is_tree ? nodes[node].operands : std::vector<Size>{node - 1}) {
      follower[earlier] = node;
    }
  }
  std::vector<double> gathered(nodes.size());
  std::vector<Size> piece_of(nodes.size(), kNone);
  Size count = 0;
  for (Size node = kOne + 1; node <= root(); ++node) {
    gathered[node] += work_of(nodes[node]);
    if (node == root() || (gathered[node] >= least_work && !nodes[node].is_input())) {
      piece_of[node] = count++;
    } else {
      gathered[follower[node]] += gathered[node];
    }
  }
  std::vector<Piece> pieces(count);
  for (Size node = root() - 1; node > kOne; --node) {
    if (piece_of[node] == kNone) {
      piece_of[node] = piece_of[follower[node]];
    } else {
      pieces[piece_of[node]].parent = piece_of[follower[node]];
    }
  }
  for (Size node = kOne + 1; node <= root(); ++node) {
    pieces[piece_of[node]].nodes.push_back(node);
  }
  return pieces;
}

double Plan::parallelism(const std::vector<Piece>& pieces) const {
  std::vector<double> longest_path(pieces.size());
  for (std::size_t number = 0; number < pieces.size(); ++number) {
    for (const Size node : pieces[number].nodes) {
      longest_path[number] += work_of(nodes[node]);
    }
    const Size parent = pieces[number].parent;
    if (parent != kNone) {
      longest_path[parent] = std::max(longest_path[parent], longest_path[number]);
    }
  }
  return work / longest_path.back();
}

}  // namespace squnitary
