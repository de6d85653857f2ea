// Exact draws, in one depth-first walk over the circuit.
//
// A visit to a node brings a vector v for each row, and draws the node's missing variables from
// |vᵀℓ(x)|². At a sum it chooses a column to visit the left operand with. That operand's ℓ is then
// known, and gives the right operand's v.
#pragma once

#include <map>
#include <set>

#include "choices.h"
#include "draws.h"
#include "sweep.h"

namespace squnitary {
namespace {

class Sampler {
 public:
  // `evidence` holds the value of every node.
  explicit Sampler(const Block& evidence)
      : evidence_(evidence),
        drawn_(evidence.call, evidence.job, evidence.rows, evidence.count, Holes::kNowhere,
               nullptr),
        drawer_(drawn_) {
    const Array& result = evidence.call.drawn;
    for (Size variable = 0; variable < result.shape[1]; ++variable) {
      drawn_.drawn.push_back(observe(evidence, variable));
      for (Size row = 0; row < evidence.count; ++row) {
        result.write(result.at(evidence.job.instance, variable, evidence.rows[row]),
                     value_at(evidence, variable, row));
      }
    }
  }

  // A stack stands in for recursion, since a chain may be very deep.
  void walk() {
    std::vector<Visit> stack;
    stack.push_back(new_visit(evidence_.call.plan.root(), evidence_.count));
    for (Size row = 0; row < evidence_.count; ++row) {
      if (needs_draw(stack[0].index, row)) {
        *stack[0].add(row) = scalar(1);
      }
    }
    while (!stack.empty()) {
      Visit& visit = stack.back();
      const Node& node = evidence_.node(visit.index);
      const std::size_t step = visit.steps++;
      if (step == 0) {
        enter(visit);
      }
      if (step == 2 * node.terms.size()) {
        leave(visit);
        stack.pop_back();
        continue;
      }
      Visit next = step % 2 == 0 ? std::move(visit.left_visits[step / 2]) : across(visit, step / 2);
      if (next.index != kOne) {
        stack.push_back(std::move(next));
      }
    }
  }

 private:
  struct Visit {
    Size index;
    Size width;
    Buffer<Scalar> vectors;  // (rows, width)
    std::vector<Size> rows;
    std::vector<Size> terms;  // the one that each row chose
    std::vector<Visit> left_visits;
    std::size_t steps = 0;
    Size noise = 0;

    Scalar* add(Size row) {
      rows.push_back(row);
      return &vectors[(static_cast<Size>(rows.size()) - 1) * width];
    }
  };

  [[nodiscard]] Visit new_visit(Size index, Size most_rows) const {
    const Size width = evidence_.node(index).width;
    return {index, width, Buffer<Scalar>(most_rows * width), {}, {}, {}};
  }

  [[nodiscard]] bool needs_draw(Size index, Size row) const {
    return !evidence_.values[index].is_pure(row);
  }

  // `body(first, count, Wᵀv)` for runs of `vectors`, which is (rows, width).
  template <class Body>
  void for_pulled(const Node& node, const Scalar* vectors, Size rows, const Body& body) const {
    constexpr Size kRun = 64;
    const Scalars weight = evidence_.dense_weight(node);
    for (Size first = 0; first < rows; first += kRun) {
      const Size count = std::min(kRun, rows - first);
      body(first, count,
           product(vectors + first * node.width, weight.data(), count, node.width, node.columns)
               .data());
    }
  }

  void enter(Visit& visit) {
    const Node& node = evidence_.node(visit.index);
    const auto rows = static_cast<Size>(visit.rows.size());
    visit.noise = next_noise_;
    next_noise_ += 2;
    for (Size own = 0; own < rows; ++own) {  // only directions matter
      Scalar* vector = &visit.vectors[own * visit.width];
      Real size{};
      for (Size unit = 0; unit < visit.width; ++unit) {
        size = larger(size, magnitude(vector[unit]));
      }
      const Real factor = power_of_two(-exponent_of(size));
      for (Size unit = 0; unit < visit.width; ++unit) {
        vector[unit] = scale(vector[unit], factor);
      }
    }
    if (!node.is_input()) {
      down(visit);
      return;
    }
    for_pulled(node, visit.vectors.data(), rows, [&](Size first, Size count, Scalar* pulled) {
      drawer_.draw(node.variable, &visit.rows[first], count, pulled, visit.noise);
    });
  }

  // Choose each row's term and column. The terms of a sum are a mixture, until `redraw`.
  void down(Visit& visit) {
    const Node& node = evidence_.node(visit.index);
    const auto rows = static_cast<Size>(visit.rows.size());
    std::vector<Columns> columns;
    std::vector<Size> starts{0};
    for (const Term& term : node.terms) {
      columns.emplace_back(evidence_, term);
      starts.push_back(starts.back() + evidence_.node(term.right).width);
      visit.left_visits.push_back(new_visit(term.left, rows));
    }
    const Buffer<Real> masses(starts.back());
    visit.terms.assign(rows, 0);
    const auto choose = [&](Size own, const Scalar* pulled) {
      const Size row = visit.rows[own];
      // A trailing term underflows, and so does the rounding in a factor of low rank. Unitary
      // weights magnify neither, so that is harmless beside a chosen mass that is not small.
      Size column = kNone;
      harmless_if(evidence_.call.is_unitary ? FE_UNDERFLOW : 0, [&] {
        for (std::size_t number = 0; number < columns.size(); ++number) {
          const Term& term = node.terms[number];
          columns[number].weigh(row, pulled + term.first_column, &masses[starts[number]]);
          const int shift = evidence_.values[term.left].exponents[row] +
                            evidence_.values[term.right].exponents[row] -
                            evidence_.values[visit.index].exponents[row];
          const Real factor = power_of_two(2 * shift);
          for (Size place = starts[number]; place < starts[number + 1]; ++place) {
            masses[place] *= factor;
          }
        }
        column = pick(masses.data(), starts.back(), level_of(evidence_, visit.noise, row)).index;
        return column != kNone && outweighs_underflows(masses[column]);
      });
      const Size number =
          std::upper_bound(starts.begin(), starts.end(), column) - starts.begin() - 1;
      visit.terms[own] = number;  // kNone if the row is impossible
      if (column != kNone && needs_draw(node.terms[number].left, row)) {
        columns[number].copy(column - starts[number], visit.left_visits[number].add(row));
      }
    };
    for_pulled(node, visit.vectors.data(), rows, [&](Size first, Size count, const Scalar* pulled) {
      for (Size own = first; own < first + count; ++own) {
        if (node.terms.size() > 1 || needs_draw(node.terms[0].left, visit.rows[own])) {
          choose(own, pulled + (own - first) * node.columns);
        }
      }
    });
  }

  // The right operand's v is Uᵀℓ, for the left one's ℓ.
  Visit across(const Visit& visit, std::size_t number) {
    const Node& node = evidence_.node(visit.index);
    const Term& term = node.terms[number];
    Visit right = new_visit(term.right, static_cast<Size>(visit.rows.size()));
    Visit selected = new_visit(visit.index, static_cast<Size>(visit.rows.size()));
    for (std::size_t own = 0; own < visit.rows.size(); ++own) {
      if (visit.terms[own] == static_cast<Size>(number) &&
          needs_draw(term.right, visit.rows[own])) {
        std::copy_n(&visit.vectors[static_cast<Size>(own) * visit.width], visit.width,
                    selected.add(visit.rows[own]));
      }
    }
    const Size left_width = evidence_.node(term.left).width;
    const auto contract = [&](Size row, const Scalar* pulled) {
      const Batch<Real> left = gather_vectors(drawn_, term.left, RowTile<Real>(&row, 1));
      Scalar* target = right.add(row);
      for (Size first = 0; first < right.width; first += kLanes) {
        const Size count = right.width - first;
        Lanes sum{};
        if (term.is_hadamard) {
          sum = load_lanes(pulled + first, count) * load_lanes(&left[first], count);
        }
        for (Size unit = 0; !term.is_hadamard && unit < left_width; ++unit) {
          sum += load_lanes(pulled + unit * right.width + first, count) * left[unit];
        }
        store_lanes(target + first, sum, count);
      }
    };
    for_pulled(node, selected.vectors.data(), static_cast<Size>(selected.rows.size()),
               [&](Size first, Size count, const Scalar* pulled) {
                 for (Size own = 0; own < count; ++own) {
                   contract(selected.rows[first + own],
                            pulled + own * node.columns + term.first_column);
                 }
               });
    return right;
  }

  void leave(const Visit& visit) {
    if (evidence_.node(visit.index).terms.size() > 1) {
      redraw(visit);
      return;
    }
    forward(drawn_, visit.index);
    if (!evidence_.call.plan.has_forks) {
      release_operands(drawn_, visit.index, false);
    }
  }

  // With a witness integrated out, the terms do not interfere. So choosing one gets every other
  // variable right. Given those, vᵀℓ is linear in the witness's functions, and it is drawn again.
  void redraw(const Visit& visit) {
    const Node& node = evidence_.node(visit.index);
    const std::vector<Size> below = nodes_below(visit.index);
    for (const Size index : below) {
      forward(drawn_, index);
      drawn_.values[index].cotangents = Buffer<Lanes>();
    }
    std::map<Size, std::vector<Size>> rows_by_witness;
    Lanes* seeds = drawn_.cotangents_of(visit.index);
    for (std::size_t own = 0; own < visit.rows.size(); ++own) {
      const Size row = visit.rows[own];
      for (Size unit = 0; unit < visit.width; ++unit) {
        set_lane(seeds[row / kLanes * visit.width + unit], row % kLanes,
                 visit.vectors[static_cast<Size>(own) * visit.width + unit]);
      }
      const auto witness =
          std::find_if(node.witnesses.begin(), node.witnesses.end(),
                       [&](Size variable) { return is_free(evidence_, variable, row); });
      if (witness != node.witnesses.end()) {
        rows_by_witness[*witness].push_back(row);
      }
    }
    for (auto index = below.rbegin(); index != below.rend(); ++index) {
      if (!evidence_.node(*index).is_input()) {
        // A term that trails by the range of a double adds nothing to a draw.
        harmless(SQUNITARY_BITS == 64 ? FE_UNDERFLOW : 0,
                 [&] { backward_sum_vectors(drawn_, *index, nullptr); });
      }
    }
    for (const auto& [witness, rows] : rows_by_witness) {
      const Buffer<Scalar> sums = coefficients(below, witness, rows);
      drawer_.draw(witness, rows.data(), static_cast<Size>(rows.size()), sums.data(),
                   visit.noise + 1);
    }
    for (const Size index : below) {
      forward(drawn_, index);
    }
  }

  // (rows, size): Σ Eᵀg over the witness's inputs, each with its cotangent g, up to a factor.
  Buffer<Scalar> coefficients(const std::vector<Size>& below, Size witness,
                              const std::vector<Size>& rows) {
    std::vector<Size> inputs;
    std::copy_if(below.begin(), below.end(), std::back_inserter(inputs),
                 [&](Size index) { return evidence_.node(index).variable == witness; });
    const Size size = evidence_.call.plan.variables[witness].size;
    auto sums = Buffer<Scalar>::zeros(static_cast<Size>(rows.size()) * size);
    for (const Size index : inputs) {
      const Scalars weight = evidence_.weight(evidence_.node(index));
      const Size width = evidence_.node(index).width;
      Scalar* sum = sums.data();
      for (const Size row : rows) {
        const Real factor = power_of_two(drawn_.values[inputs[0]].exponents[row] -
                                         drawn_.values[index].exponents[row]);
        for (Size unit = 0; unit < width; ++unit) {
          const Scalar slope = scale(
              lane(drawn_.cotangents_of(index)[row / kLanes * width + unit], row % kLanes), factor);
          for (Size function = 0; function < size; ++function) {
            sum[function] = add_product(sum[function], weight[unit * size + function], slope);
          }
        }
        sum += size;
      }
    }
    return sums;
  }

  // With the node itself, operands first.
  [[nodiscard]] std::vector<Size> nodes_below(Size top) const {
    std::set<Size, std::greater<>> found{top};
    for (const Size index : found) {  // an operand has a lower number, so the loop reaches it
      found.insert(evidence_.node(index).operands.begin(), evidence_.node(index).operands.end());
    }
    return {found.rbegin(), found.rend()};
  }

  const Block& evidence_;
  Block drawn_;  // the vectors of the rows as drawn so far
  Drawer drawer_;
  Size next_noise_ = 0;
};

}  // namespace
}  // namespace squnitary
