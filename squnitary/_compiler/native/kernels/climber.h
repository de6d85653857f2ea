// Coordinate ascent on a tree over discrete variables, by depth-first walks.
//
// A walk brings each node the derivative of ψ by its value. At an input that gives ψ at every
// state, and the variable takes its best one at once. The nodes above are computed again as the
// walk leaves them, so each later variable sees all earlier changes, and a whole walk costs a few
// passes.
#pragma once

#include "sweep.h"

namespace squnitary {
namespace {

class Climber {
 public:
  // The block holds the values of a forward pass.
  explicit Climber(Block& block) : block_(block), is_open_(block.values.size()) {
    for (Size index = kOne + 1; index < static_cast<Size>(is_open_.size()); ++index) {
      restore(block, index);
      const Node& node = block.node(index);
      for (const Size operand : node.operands) {
        is_open_[index] = is_open_[index] || is_open_[operand];
      }
      for (Size row = 0; node.is_input() && row < block.count; ++row) {
        is_open_[index] = is_open_[index] || may_change(node.variable, row);
        block.call.drawn.write(place(node.variable, row), value_at(block, node.variable, row));
      }
    }
  }

  void climb() {
    constexpr int kMostWalks = 1000;  // only against a cycle of rounding errors
    for (int walks = 0; walks < kMostWalks && walk(); ++walks) {
    }
  }

 private:
  [[nodiscard]] Size place(Size variable, Size row) const {
    return block_.call.drawn.at(block_.job.instance, variable, block_.rows[row]);
  }

  [[nodiscard]] bool may_change(Size variable, Size row) const {
    const Array& mask = block_.call.may_change;
    return mask.as<std::uint8_t>()[mask.at(block_.job.instance, variable, block_.rows[row])] != 0;
  }

  // Whether any value changed. A stack stands in for recursion, since a chain may be very deep.
  bool walk() {
    const Size root = block_.call.plan.root();
    std::fill_n(block_.cotangents_of(root), block_.tiles,
                number<Vector>(Vector{} + Real(1), Vector{}));
    bool has_changed = false;
    std::vector<std::pair<Size, std::size_t>> stack{{root, 0}};  // with the operands that are done
    while (!stack.empty()) {
      const auto [index, done] = stack.back();
      const Node& node = block_.node(index);
      ++stack.back().second;
      if (node.is_input()) {
        has_changed |= improve(index);
        stack.pop_back();
      } else if (done == node.operands.size()) {
        forward(block_, index);
        stack.pop_back();
      } else if (is_open_[node.operands[done]]) {
        pull(index, node.operands[done]);
        stack.emplace_back(node.operands[done], 0);
      }
    }
    return has_changed;
  }

  // Give an operand its cotangent. Only its direction matters, so its scale is dropped.
  void pull(Size index, Size operand) {
    for (const Size own : block_.node(index).operands) {
      block_.values[own].cotangents = Buffer<Lanes>();
    }
    find_exponents(block_, index);
    backward_sum_vectors(block_, index, nullptr);
    Value direction;
    direction.exponents = Buffer<int>::zeros(block_.lanes);
    std::swap(direction.vectors, block_.values[operand].cotangents);
    normalise_vectors(block_, direction, block_.node(operand).width);
    std::swap(direction.vectors, block_.values[operand].cotangents);
  }

  // Each unit at each state, (width, states).
  [[nodiscard]] Scalars table_of(const Node& node) const {
    const Variable& basis = block_.call.plan.variables[node.variable];
    Scalars weight = block_.weight(node);
    if (basis.table == kNone) {
      return weight;
    }
    const Array& array = block_.call.evidence.tables[basis.table].functions;
    const Scalars functions(array, array.at(block_.job.instance, basis.entry),
                            basis.states * basis.size);
    const auto by_function = transposed(functions.data(), basis.states, basis.size);
    return Scalars(
        product(weight.data(), by_function.data(), node.width, basis.size, basis.states));
  }

  // exp(logit) in each lane of a tile.
  [[nodiscard]] Vector factors_of(Size variable, Size state, Size tile) const {
    Vector factors = Vector{} + Real(1);
    const Array& logits = block_.call.logits;
    for (Size row = tile * kLanes; row < std::min((tile + 1) * kLanes, block_.count); ++row) {
      constexpr double kLeast = -(1 << 20);  // as in Python, a smaller weight is zero
      const Size position = logits.at(block_.job.instance, variable, state, block_.rows[row]);
      const double bits = logits.read(position) / std::log(2.0);
      const int whole = bits > kLeast ? static_cast<int>(std::min(bits, 0.0)) : 0;
      const double rest = bits > kLeast ? std::exp2(bits - whole) : 0;
      lanes_of(&factors)[row % kLanes] = static_cast<Real>(rest) * power_of_two(whole);
    }
    return factors;
  }

  // Move each row to its best state, if that gains more than rounding. Gives whether any moved.
  bool improve(Size index) {
    const Node& node = block_.node(index);
    Value& value = block_.values[index];
    const Array& values = block_.call.drawn;
    const Size states = block_.call.plan.variables[node.variable].states;
    const auto least_gain = static_cast<Real>(values.type == Type::kFloat ? 1 + 1e-4 : 1 + 1e-9);
    const Scalars table = table_of(node);
    const Buffer<Vector> masses(states);
    bool has_changed = false;
    const auto fill = [&](Size tile, const auto& put) {
      std::for_each_n(value.cotangents.data() + tile * node.width, node.width, put);
    };
    const auto take = [&](Size tile, const Lanes* amplitudes) {
      Vector best{};
      Vector best_state{};
      for (Size state = 0; state < states; ++state) {
        masses[state] = squared(amplitudes[state]);
        if (block_.call.logits.is_given()) {
          masses[state] *= factors_of(node.variable, state, tile);
        }
        best_state = masses[state] > best ? Vector{} + static_cast<Real>(static_cast<double>(state))
                                          : best_state;
        best = larger(masses[state], best);
      }
      for (Size row = tile * kLanes; row < std::min((tile + 1) * kLanes, block_.count); ++row) {
        const Size own = row % kLanes;
        const double now = values.read(place(node.variable, row));
        if (!may_change(node.variable, row) || !(now >= 0 && now < static_cast<double>(states)) ||
            !(lanes_of(&best)[own] > least_gain * lanes_of(&masses[static_cast<Size>(now)])[own])) {
          continue;
        }
        const auto state = static_cast<double>(lanes_of(&best_state)[own]);
        values.write(place(node.variable, row), state);
        value.exponents[row] = 0;
        for (Size unit = 0; unit < node.width; ++unit) {
          set_lane(value.vectors[tile * node.width + unit], own,
                   table[unit * states + static_cast<Size>(state)]);
        }
        has_changed = true;
      }
    };
    multiply(Planes<Real>(table.data(), node.width, states, states).transposed(), block_.tiles,
             fill, take);
    normalise_vectors(block_, value, node.width);
    return has_changed;
  }

  Block& block_;
  std::vector<bool> is_open_;  // for each node, whether a variable below it may change
};

}  // namespace
}  // namespace squnitary
