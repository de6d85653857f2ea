// Reading a call's arrays in the order in which Python passes them, and checking each.
#include "call.h"

#include <numeric>
#include <string>
#include <utility>

namespace squnitary {
namespace {

class Arrays {
 public:
  explicit Arrays(std::vector<Array> arrays) : arrays_(std::move(arrays)) {}

  Array take(const std::string& name, Kind kind, const std::vector<Axis>& axes) {
    require_array(name, peek(), kind, axes);
    return arrays_[next_++];
  }

  Array take_if_given(const std::string& name, Kind kind, const std::vector<Axis>& axes) {
    return peek().is_given() ? take(name, kind, axes) : arrays_[next_++];
  }

  // An array with exactly the type of `like`.
  Array take_like(const std::string& name, const Array& like, const std::vector<Axis>& axes) {
    require(peek().type == like.type && peek().is_complex == like.is_complex,
            "the weights and what goes with them must have one type");
    return take(name, Kind::kNumber, axes);
  }

  [[nodiscard]] bool has_more() const { return next_ < arrays_.size(); }

  [[nodiscard]] const Array& peek() const {
    require(has_more(), "the call has too few arrays");
    return arrays_[next_];
  }

 private:
  std::vector<Array> arrays_;
  std::size_t next_ = 0;
};

// `places` says which entry of `table` belongs to each variable.
void require_places(const Array& places, const Array& table) {
  require(places.is_given() == table.is_given(), "soft evidence needs a table and its places");
  for (Size index = 0; places.is_given() && index < places.size(); ++index) {
    const Size place = places.as<std::int32_t>()[index];
    require(0 <= place && place < table.shape[1], "soft evidence names an entry that it lacks");
  }
}

void read_table(Arrays& arguments, Call& call, Size number) {
  Size entries = 0;
  Variable basis{};
  for (const Variable& variable : call.plan.variables) {
    if (variable.table == number) {
      require(entries == 0 || (variable.states == basis.states && variable.size == basis.size),
              "the variables of a table must have one basis");
      require(variable.entry == entries++, "a table's entries must be numbered in order");
      basis = variable;
    }
  }
  require(entries > 0, "a table has no variable");
  const Axis instances = shared(call.instances);
  const Axis own = shared(entries);
  const Axis rows = shared(call.rows);
  const Axis columns = basis.states > 0 ? Axis(basis.states) : rows;
  Table table;
  table.functions =
      arguments.take("functions", Kind::kNumber, {instances, own, columns, basis.size});
  table.exponents = arguments.take("exponents", Kind::kInteger, {instances, own, columns});
  table.grid_functions = arguments.take_if_given(
      "a grid", Kind::kNumber,
      {instances, own, rows, basis.states > 0 ? basis.states : kAnyLength, basis.size});
  const Size points = table.grid_functions.is_given() ? table.grid_functions.shape[3] : 0;
  const auto panel = static_cast<Size>(call.panel_nodes.size());
  table.grid_weights =
      arguments.take_if_given("weights", Kind::kReal, {instances, own, rows, points});
  table.grid_exponents = arguments.take_if_given("scales", Kind::kInteger, {instances, own, rows});
  table.edges =
      arguments.take_if_given("edges", Kind::kReal, {instances, own, rows, points / panel + 1});
  const bool has_edges = basis.states > 0 || (table.edges.is_given() && points % panel == 0);
  require(points == 0 ||
              (table.grid_weights.is_given() && table.grid_exponents.is_given() && has_edges),
          "a grid is incomplete");
  call.evidence.tables.push_back(table);
}

void read_evidence(Arrays& arguments, Call& call) {
  const Axis instances = shared(call.instances);
  const Axis rows = shared(call.rows);
  const auto variables = static_cast<Size>(call.plan.variables.size());
  const std::vector<Axis> cells{instances, variables, rows};
  const std::vector<Axis> places{instances, variables, 1};
  const std::vector<Axis> matrices{instances, kAnyLength, shared(2), kAnyLength, kAnyLength, rows};
  Evidence& evidence = call.evidence;
  evidence.values = arguments.take("values", Kind::kReal, cells);
  evidence.free = arguments.take_if_given("free", Kind::kBool, cells);
  evidence.lower = arguments.take_if_given("lower", Kind::kReal, cells);
  evidence.upper = arguments.take_if_given("upper", Kind::kReal, cells);
  evidence.allowed =
      arguments.take_if_given("allowed", Kind::kReal, {instances, kAnyLength, kAnyLength, rows});
  evidence.allowed_at = arguments.take_if_given("allowed_at", Kind::kInteger, places);
  if (arguments.peek().type == Type::kInt32) {  // they are left out if there are none
    const std::vector<Size>& shape = evidence.allowed.shape;
    evidence.allowed_exponents =
        arguments.take("allowed_exponents", Kind::kInteger, {shape.begin(), shape.end()});
  }
  evidence.operators = arguments.take_if_given("operators", Kind::kReal, matrices);
  evidence.operators_at = arguments.take_if_given("operators_at", Kind::kInteger, places);
  evidence.roots = arguments.take_if_given("roots", Kind::kReal, matrices);
  require(evidence.lower.is_given() == evidence.upper.is_given(), "bounds come in pairs");
  require_places(evidence.allowed_at, evidence.allowed);
  require_places(evidence.operators_at, evidence.operators);
  if (call.goal == Goal::kDraws) {
    require_places(evidence.operators_at, evidence.roots);
  }
  for (Size table = 0; table < call.plan.tables; ++table) {
    read_table(arguments, call, table);
  }
}

void read_stacks(Arrays& arguments, Call& call) {
  const Array first = arguments.peek();
  for (const Stack& stack : call.plan.stacks) {
    call.stacks.push_back(arguments.take_like(
        "a stack", first, {shared(call.instances), kAnyLength, stack.rows, stack.columns}));
    // A sharded stack may end with spare matrices.
    const Size components = call.stacks.back().shape[1] / stack.members;
    require(components >= call.components, "a stack has too few matrices");
  }
}

// All but the last `kept` axes of each array become one. XLA would copy it to reshape it.
void merge_leading_axes(std::vector<Array>& arrays, const std::vector<std::size_t>& kept) {
  require(arrays.size() == kept.size(), "the call has the wrong number of arrays");
  for (std::size_t number = 0; number < arrays.size(); ++number) {
    std::vector<Size>& shape = arrays[number].shape;
    require(shape.size() >= kept[number], "an array has too few axes");
    const auto end = shape.end() - static_cast<Size>(kept[number]);
    const Size length = std::accumulate(shape.begin(), end, Size{1}, std::multiplies<>());
    shape.insert(shape.erase(shape.begin(), end), length);
  }
}

}  // namespace

Call::Call(Options options, Plan circuit, std::vector<Array> argument_list,
           std::vector<Array> result_list)
    : Options(std::move(options)), plan(std::move(circuit)) {
  Arrays arguments(std::move(argument_list));
  Arrays results(std::move(result_list));
  require(!panel_nodes.empty() && panel_nodes.size() == panel_weights.size(), "bad panel rule");
  require(instances > 0 && rows > 0 && components > 0, "the call is empty");
  read_stacks(arguments, *this);
  read_evidence(arguments, *this);
  const Array has_drifted =
      arguments.take_if_given("has_drifted", Kind::kBool, {shared(instances), 1});
  for (Size place = 0; has_drifted.is_given() && place < has_drifted.size(); ++place) {
    is_unitary &= has_drifted.as<std::uint8_t>()[place] == 0;  // all instances take one way
  }
  const bool needs_complete_rows =
      goal == Goal::kSlopes || goal == Goal::kChange || goal == Goal::kClimb;
  require(goal == Goal::kRoots || goal == Goal::kGradient || is_complete() == needs_complete_rows,
          "slopes, changes and climbs need complete rows, and environments and draws need a mask");
  if (goal == Goal::kGradient) {
    value = arguments.take("the cotangent", Kind::kNumber, {shared(instances), rows});
    exponent = arguments.take("the exponent", Kind::kInteger, {shared(instances), rows});
    log_norm = arguments.take("the cotangent of log Z", Kind::kReal, {shared(instances)});
    tickets = arguments.take_if_given("tickets", Kind::kInteger, {shared(instances), 2});
    for (const Array& stack : stacks) {
      gradients.push_back(results.take_like(
          "a gradient", stack, {instances, stack.shape[1], stack.shape[2], stack.shape[3]}));
    }
    if (results.has_more()) {
      const std::vector<Size>& shape = evidence.allowed.shape;
      require(evidence.allowed.is_given(), "a gradient by soft evidence needs some");
      by_allowed = results.take("a gradient", Kind::kReal, {instances, shape[1], shape[2], rows});
    }
    return;
  }
  value = results.take("the value", Kind::kNumber, {instances, rows});
  exponent = results.take("the exponent", Kind::kInteger, {instances, rows});
  log_norm = results.take("log Z", Kind::kReal, {instances});
  if (goal == Goal::kRoots) {
    tickets = results.take_if_given("tickets", Kind::kInteger, {instances, 2});
  } else if (goal == Goal::kChange) {
    for (const Array& stack : stacks) {
      tangents.push_back(arguments.take_like(
          "a tangent", stack, {shared(instances), stack.shape[1], stack.shape[2], stack.shape[3]}));
    }
    by_input = results.take("the change", Kind::kNumber, {instances, plan.root() + 1, rows});
  } else if (goal == Goal::kClimb) {
    const auto variables = static_cast<Size>(plan.variables.size());
    may_change =
        arguments.take("may_change", Kind::kBool, {shared(instances), variables, shared(rows)});
    logits = arguments.take_if_given("logits", Kind::kReal,
                                     {shared(instances), variables, kAnyLength, shared(rows)});
    drawn = results.take("the rows", Kind::kReal, {instances, variables, rows});
    require(plan.is_tree && !plan.has_forks, "a climb needs a tree");
    for (const Variable& variable : plan.variables) {
      require(variable.states > 0 && (!logits.is_given() || variable.states <= logits.shape[2]),
              "a climb needs discrete variables, and a logit for each state");
    }
  } else if (goal == Goal::kDraws) {
    choices = arguments.take("choices", Kind::kInteger, {shared(instances), rows});
    noise = arguments.take("noise", Kind::kReal, {shared(instances), kAnyLength, rows});
    drawn = results.take("draws", Kind::kReal,
                         {instances, static_cast<Size>(plan.variables.size()), rows});
  } else {
    const Size length = goal == Goal::kSlopes ? plan.input_units : plan.input_squares;
    by_input = results.take("the answer", Kind::kNumber, {instances, rows, length});
    unit_exponents = results.take("exponents", Kind::kInteger, {instances, rows, plan.input_units});
  }
}

LandingCall::LandingCall(std::vector<Array> argument_list, std::vector<Array> result_list) {
  merge_leading_axes(argument_list, {2, 2, 3, 0, 1});
  merge_leading_axes(result_list, {2, 3, 0, 0});
  Arrays arguments(std::move(argument_list));
  Arrays results(std::move(result_list));
  weights = arguments.take("weights", Kind::kNumber, {kAnyLength, kAnyLength, kAnyLength});
  const Size count = weights.shape[0];
  const std::vector<Axis> matrices{count, weights.shape[1], weights.shape[2]};
  const std::vector<Axis> planes{count, weights.parts(), weights.shape[1], weights.shape[2]};
  require(weights.shape[1] <= weights.shape[2], "the matrices must be wide");
  Array real = weights;
  real.is_complex = false;
  gradient = arguments.take_like("the gradient", weights, matrices);
  momentum = arguments.take_like("the momentum", real, planes);
  squares = arguments.take("squares", Kind::kReal, {count});
  settings = arguments.take("settings", Kind::kReal, {shared(count), 5});
  update = results.take_like("the update", weights, matrices);
  new_momentum = results.take_like("the momentum", real, planes);
  new_squares = results.take("squares", Kind::kReal, {count});
  distance = results.take("the distance", Kind::kReal, {count});
}

SequenceCall::SequenceCall(double clip, std::vector<Array> argument_list,
                           std::vector<Array> result_list)
    : clip(clip) {
  Arrays arguments(std::move(argument_list));
  Arrays results(std::move(result_list));
  matrices = arguments.take("the matrices", Kind::kNumber, {kAnyLength, kAnyLength, kAnyLength});
  require(matrices.shape[2] == width(), "the matrices must be square");
  gram = arguments.take_if_given("the Gram matrix", Kind::kNumber, {width(), width()});
  symbols = arguments.take("the symbols", Kind::kReal, {kAnyLength, kAnyLength});
  const Size rows = symbols.shape[1];
  lengths = arguments.take("the lengths", Kind::kInteger, {rows});
  for (Size row = 0; row < rows; ++row) {
    require(0 <= length_of(row) && length_of(row) <= symbols.shape[0], "a length is out of range");
  }
  start = arguments.take("the start", Kind::kNumber, {width(), shared(rows)});
  start_exponents = arguments.take("exponents", Kind::kInteger, {width(), shared(rows)});
  end = results.take("the end", Kind::kNumber, {width(), rows});
  if (arguments.has_more()) {
    logs = arguments.take("the cotangent", Kind::kReal, {shared(rows)});
    by_weights = results.take_like("the gradient", matrices, {states() + 1, width(), width()});
  } else {
    end_exponents = results.take("exponents", Kind::kInteger, {width(), rows});
    logs = results.take("the logarithms", Kind::kReal, {rows});
  }
}

bool SequenceCall::has_gap(Size row) const {
  for (Size position = 0; position < length_of(row); ++position) {
    if (symbol(position, row) == kNone) {
      return true;
    }
  }
  return false;
}

ProbeCall::ProbeCall(std::vector<Array> argument_list, std::vector<Array> result_list) {
  Arrays arguments(std::move(argument_list));
  coefficients = arguments.take("the probe", Kind::kNumber, {1, kAnyLength});
  result =
      Arrays(std::move(result_list)).take("the result", Kind::kReal, {kAnyLength, kAnyLength, 3});
  Size matrices = 0;
  while (arguments.has_more()) {
    stacks.push_back(arguments.take_like(
        "a stack", coefficients, {shared(result.shape[0]), kAnyLength, kAnyLength, kAnyLength}));
    require(stacks.back().shape[2] <= coefficients.shape[1], "the probe is too short");
    matrices += stacks.back().shape[1];
  }
  require(matrices == result.shape[1], "the result needs an entry for each matrix");
}

}  // namespace squnitary
