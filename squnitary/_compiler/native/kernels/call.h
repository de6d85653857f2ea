// What one foreign call reads and writes. Every array starts with an axis of instances, which are
// independent: the components of a mixture, or what `vmap` maps over.
#pragma once

#include <array>
#include <vector>

#include "arrays.h"
#include "plan.h"
#include "saved.h"
#include "tasks.h"

namespace squnitary {

// In the order of `Goal` in native/sweeps.py.
enum class Goal : std::uint8_t {
  kRoots,
  kGradient,
  kSlopes,
  kEnvironments,
  kChange,
  kClimb,
  kDraws
};

// The functions of one basis. `entries` are the variables that have it.
struct Table {
  Array functions;       // (entries, states or rows, size)
  Array exponents;       // (entries, states or rows)
  Array grid_functions;  // (entries, rows, points, size): at the points of a quadrature
  Array grid_weights;    // (entries, rows, points)
  Array grid_exponents;  // (entries, rows)
  Array edges;           // (entries, rows, panels + 1), for a continuous basis
};

// As `Evidence` in Python.
struct Evidence {
  Array values;             // (variables, rows)
  Array free;               // (variables, rows); not given if the rows are complete
  Array lower;              // (variables, rows)
  Array upper;              // (variables, rows)
  Array allowed;            // (entries, states, rows)
  Array allowed_exponents;  // as `allowed`, or not given: its entries count times 2^exponent
  Array allowed_at;         // (variables, 1)
  Array operators;          // (entries, parts, size, size, rows)
  Array operators_at;       // (variables, 1)
  Array roots;              // as the operators
  std::vector<Table> tables;
};

struct Options {
  Goal goal;
  Size instances;
  Size rows;
  Size components;  // in the stacks of one instance; only draws have several
  bool is_unitary;
  bool to_observed;  // environments go down to the observed variables too
  double clip;       // 0 for none
  std::vector<double> panel_nodes;
  std::vector<double> panel_weights;
};

struct Call : Options {
  Plan plan;
  std::vector<Array> stacks;
  Evidence evidence;

  // Results. For a gradient they are arguments: the exponent, and cotangents of the other two.
  Array value;     // (rows)
  Array exponent;  // (rows)
  Array log_norm;  // ()

  Array tickets;  // (2): the halves of one for what is saved, if the roots are to have a gradient
  std::vector<Array> gradients;
  Array by_allowed;  // the gradient by `Evidence::allowed` in each row, if that is wanted
  std::vector<Array> tangents;  // of the stacks, for a change
  Array by_input;  // (rows, units or squares): slopes or environments. (nodes, rows): a change
  Array unit_exponents;  // (rows, units)
  Array choices;         // (rows)
  Array noise;           // (numbers, rows)
  Array may_change;      // (variables, rows), in a climb
  Array logits;  // (variables, states, rows), which add to what a climb maximises; or not given
  Array drawn;   // (variables, rows)

  // Throws unless the arrays fit the plan and each other.
  Call(Options options, Plan circuit, std::vector<Array> arguments, std::vector<Array> results);

  [[nodiscard]] bool is_complete() const { return !evidence.free.is_given(); }
};

// Rows of one instance and component, which are answered in one precision.
struct Job {
  Size instance;
  Size component;
  std::vector<Size> rows;
};

// One step of `landing_pc` on a stack of wide matrices. The comments leave out the matrices' axis.
struct LandingCall {
  Array weights;       // (rows, columns)
  Array gradient;      // the same, as `jax.grad` gives it
  Array momentum;      // (parts, rows, columns)
  Array squares;       // (): the running mean square of the direction's length
  Array settings;      // (5): rate, momentum, the newest square's weight, attraction, epsilon
  Array update;        // may be the gradient's memory
  Array new_momentum;  // may be the momentum's
  Array new_squares;
  Array distance;

  LandingCall(std::vector<Array> arguments, std::vector<Array> results);
};

// The test of probe.h, on every matrix of some stacks.
struct ProbeCall {
  Array coefficients;         // (1, at least the most rows), of the weights' type
  std::vector<Array> stacks;  // (instances or 1, matrices, rows, columns)
  Array result;               // (instances, the matrices of all stacks, 3)

  ProbeCall(std::vector<Array> arguments, std::vector<Array> results);
};

// Sequences that a tied chain reads; see sequences.h. There is no axis of instances.
struct SequenceCall {
  Array matrices;         // (states, width, width)
  Array gram;             // (width, width): Σ AA†. Not given if it counts as I
  Array start;            // (width, rows)
  Array start_exponents;  // (width, rows)
  Array symbols;          // (length, rows). NaN is a gap
  Array lengths;          // (rows)
  double clip;            // 0 for none

  Array logs;  // (rows): a result, or for a gradient its cotangent
  Array end;   // as `start`: the last vectors, or for a gradient the conjugate cotangent of `start`
  Array end_exponents;
  Array by_weights;  // (states + 1, width, width): the conjugate cotangents of matrices and gram

  SequenceCall(double clip, std::vector<Array> arguments, std::vector<Array> results);

  [[nodiscard]] Size states() const { return matrices.shape[0]; }
  [[nodiscard]] Size width() const { return matrices.shape[1]; }
  [[nodiscard]] bool is_gradient() const { return by_weights.is_given(); }
  [[nodiscard]] Size length_of(Size row) const { return lengths.as<std::int32_t>()[row]; }
  [[nodiscard]] bool has_gap(Size row) const;

  // A state, or kNone for a gap. Traced data is unchecked, so anything else counts as a gap too.
  [[nodiscard]] Size symbol(Size position, Size row) const {
    const double value = symbols.read(symbols.at(position, row));
    return value >= 0 && value < static_cast<double>(states()) ? static_cast<Size>(value) : kNone;
  }
};

// The kernels for one type of number. kernels.cc is compiled once for each.
struct Kernels {
  // False if a number left the type's range, so that the job must run again in a wider type.
  bool (*run)(const Call&, const Job&, const Threads&, Saved&);
  void (*land)(const LandingCall&, Size matrix);
  std::array<double, 3> (*probe)(const Array& coefficients, const Array& stack, Size position);
  // False as for `run`. Otherwise it has added the rows' part of `by_weights` to `sums`.
  bool (*read)(const SequenceCall&, const std::vector<Size>& rows, std::vector<double>& sums);
  const char* (*self_test)();  // null, or what is wrong
};

void run(const Call& call, const Threads& threads);
void run(const LandingCall& call, const Threads& threads);
void run(const ProbeCall& call, const Threads& threads);
void run(const SequenceCall& call, const Threads& threads);

}  // namespace squnitary
