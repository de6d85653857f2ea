// A tied chain reads sequences: v ← vAₓ, and p(x | prefix) = ‖vAₓ‖² / vGv†, where G = Σ AA†.
//
// Each row has a symbol of its own, so here the units lie in the lanes. At each position the rows
// are sorted by their symbols, and those of one symbol make one matrix product.
//
// A gap leaves a mixture of vectors, so a row that has one carries the matrix ρ = v†v instead.
//
// Cotangents here are the conjugates of JAX's. Then no step between two products conjugates.
#pragma once

#include "block.h"
#include "products.h"

namespace squnitary {
namespace {

// Re Σ a b̄.
inline Real real_dot(const Scalar* a, const Scalar* b, Size count) {
  const Size reals = count * kLanesOf<Scalar>;
  Vector sum{};
  for (Size i = 0; i < reals; i += kLanes) {
    sum += load_first(lanes_of(a) + i, reals - i) * load_first(lanes_of(b) + i, reals - i);
  }
  return sum_of_lanes(sum);
}

// target = a · of_a + b · of_b. It may be either of them.
inline void combine(Scalar* target, const Scalar* a, Real of_a, const Scalar* b, Real of_b,
                    Size count) {
  const Size reals = count * kLanesOf<Scalar>;
  for (Size i = 0; i < reals; i += kLanes) {
    const Vector first = load_first(lanes_of(a) + i, reals - i) * of_a;
    store_first(lanes_of(target) + i, first + load_first(lanes_of(b) + i, reals - i) * of_b,
                reals - i);
  }
}

inline void rescale(Scalar* target, const Scalar* source, Real factor, Size count) {
  combine(target, source, factor, source, Real{}, count);
}

// What both kinds of row need: the weights, the two ends, and the sums of the gradient.
class Chain {
 public:
  explicit Chain(const SequenceCall& call)
      : call_(call),
        width_(call.width()),
        square_(width_ * width_),
        matrices_(call.matrices, 0, call.matrices.size()),
        gram_(call.gram.is_given() ? Scalars(call.gram, 0, square_) : Scalars()),
        adjoints_(call.is_gradient() ? call.matrices.size() : 0),
        sums_(Buffer<Scalar>::zeros(call.is_gradient() ? call.by_weights.size() : 0)) {
    for (Size first = 0; first < adjoints_.size(); first += square_) {
      for (Size row = 0; row < width_; ++row) {
        for (Size column = 0; column < width_; ++column) {
          adjoints_[first + row * width_ + column] =
              conjugate(matrices_[first + column * width_ + row]);
        }
      }
    }
  }

  void add_to(std::vector<double>& sums) const {
    for (Size entry = 0; entry < sums_.size(); ++entry) {
      sums[2 * entry] += static_cast<double>(sums_[entry].re);
      sums[2 * entry + 1] += static_cast<double>(imaginary(sums_[entry]));
    }
  }

 protected:
  [[nodiscard]] const Scalar* matrix(Size symbol) const {
    return matrices_.data() + symbol * square_;
  }
  [[nodiscard]] const Scalar* adjoint(Size symbol) const {
    return adjoints_.data() + symbol * square_;
  }

  // Rows (count, width) times a square matrix.
  void times(const Scalar* rows, Size count, const Scalar* square, Scalar* result) const {
    apply(Planes<Real>(rows, count, width_, width_), square, 1, width_, result);
  }

  // a†b, for rows (count, width).
  [[nodiscard]] Buffer<Scalar> outer(const Scalar* a, const Scalar* b, Size count) const {
    Buffer<Scalar> result(square_);
    apply(Planes<Real>(a, count, width_, width_).transposed().conjugated(), b, 1, width_,
          result.data());
    return result;
  }

  // To the cotangent of a symbol's matrix. That of G comes after all of those.
  void add_gradient(Size symbol, const Scalar* added, Real factor) const {
    Scalar* sum = sums_.data() + symbol * square_;
    combine(sum, sum, Real(1), added, factor, square_);
  }

  [[nodiscard]] Real cotangent_of(Size row) const {
    return static_cast<Real>(call_.logs.read(call_.logs.at(row)));
  }

  [[nodiscard]] Real start_factor(Size unit, Size row) const {
    const Array& exponents = call_.start_exponents;
    return power_of_two(exponents.as<std::int32_t>()[exponents.at(unit, row)]);
  }

  void read_start(Size row, Scalar* vector) const {
    for (Size unit = 0; unit < width_; ++unit) {
      const Scalar mantissa = read_scalar(call_.start, call_.start.at(unit, row));
      vector[unit] = scale(mantissa, start_factor(unit, row));
    }
  }

  // Each unit gets an exponent of its own, since the result may have a narrower type.
  void write_end(Size row, const Scalar* vector, double log) const {
    call_.logs.write(row, log);
    harmless(kOutOfRange, [&] {
      for (Size unit = 0; unit < width_; ++unit) {
        const Size position = call_.end.at(unit, row);
        const int shift = exponent_of(magnitude(vector[unit]));
        write_scalar(call_.end, position, scale(vector[unit], unchecked_power_of_two(-shift)));
        call_.end_exponents.as<std::int32_t>()[position] = shift;
      }
    });
  }

  void write_start_gradient(Size row, const Scalar* cotangent) const {
    harmless(FE_UNDERFLOW, [&] {
      for (Size unit = 0; unit < width_; ++unit) {
        const Scalar entry = scale(cotangent[unit], start_factor(unit, row));
        call_.end.write_finite(call_.end.at(unit, row), static_cast<double>(entry.re),
                               static_cast<double>(imaginary(entry)));
      }
    });
  }

  // log(mass / total). It is −∞ for a mass that is not positive, and NaN for NaN.
  static double log_ratio(Real mass, Real total) {
    if (!(mass > Real{})) {
      return std::log(std::max(static_cast<double>(mass), 0.0));
    }
    const Real ratio = mass / total;
    const int shift = exponent_of(ratio);
    return std::log(static_cast<double>(ratio * power_of_two(-shift))) + shift * std::log(2.0);
  }

  const SequenceCall& call_;
  Size width_;
  Size square_;
  Scalars matrices_;
  Scalars gram_;
  Buffer<Scalar> adjoints_;
  Buffer<Scalar> sums_;
};

// A block of rows with no gap.
class PureRows : public Chain {
 public:
  PureRows(const SequenceCall& call, const std::vector<Size>& rows)
      : Chain(call), rows_(rows), logs_(rows.size()), current_(count() * width_) {}

  void run() {
    for (Size row = 0; row < count(); ++row) {
      read_start(rows_[row], of(current_, row));
    }
    for (Size number = 0; step_forward(number); ++number) {
    }
    if (!call_.is_gradient()) {
      for (Size row = 0; row < count(); ++row) {
        write_end(rows_[row], of(current_, row), logs_[row]);
      }
      return;
    }
    current_ = Buffer<Scalar>::zeros(current_.size());  // from here on, the cotangents
    std::for_each(positions_.rbegin(), positions_.rend(), [&](Position& at) { step_back(at); });
    for (Size row = 0; row < count(); ++row) {
      write_start_gradient(rows_[row], of(current_, row));
    }
    for (Size symbol = 0; symbol < call_.states() + (call_.gram.is_given() ? 1 : 0); ++symbol) {
      add_outer_products(symbol);
    }
  }

 private:
  // One row's step at one position.
  struct Step {
    Size row;     // in the block
    Real total;   // vGv†
    Real mass;    // ‖vA‖²
    Real factor;  // a power of two, which brings vA near length 1
  };

  // The steps at one position, in the order of their symbols, with a vector of each kind for each.
  struct Position {
    std::vector<Step> steps;
    std::vector<Size> edges;  // symbol x has the steps from edges[x] to edges[x + 1]
    Buffer<Scalar> before;    // v
    Buffer<Scalar> weighted;  // vG, if there is a G. `step_back` leaves G's factor of v† here
    Buffer<Scalar> after;     // vA. `step_back` leaves its cotangent here
  };

  [[nodiscard]] Size count() const { return static_cast<Size>(rows_.size()); }
  [[nodiscard]] Scalar* of(const Buffer<Scalar>& vectors, Size row) const {
    return vectors.data() + row * width_;
  }

  // A counting sort of the rows that go on. An impossible one has ended.
  [[nodiscard]] Position sorted(Size number) const {
    Position at;
    at.edges.resize(call_.states() + 2);
    std::vector<std::pair<Size, Size>> symbols;
    for (Size row = 0; row < count(); ++row) {
      if (number < call_.length_of(rows_[row]) && std::isfinite(logs_[row])) {
        symbols.emplace_back(row, call_.symbol(number, rows_[row]));
        ++at.edges[symbols.back().second + 2];
      }
    }
    std::partial_sum(at.edges.begin(), at.edges.end(), at.edges.begin());
    at.steps.resize(symbols.size());
    for (const auto& [row, symbol] : symbols) {
      at.steps[at.edges[symbol + 1]++].row = row;
    }
    return at;
  }

  // `at`'s rows times the matrix of their symbol, or its adjoint.
  void times_own(const Position& at, const Buffer<Scalar>& rows, const Scalar* first_matrix,
                 const Buffer<Scalar>& result) const {
    for (Size symbol = 0; symbol < call_.states(); ++symbol) {
      const Size first = at.edges[symbol];
      if (const Size size = at.edges[symbol + 1] - first; size > 0) {
        times(of(rows, first), size, first_matrix + symbol * square_, of(result, first));
      }
    }
  }

  // False once all rows have ended.
  bool step_forward(Size number) {
    Position at = sorted(number);
    const auto size = static_cast<Size>(at.steps.size());
    if (size == 0) {
      return false;
    }
    at.before = Buffer<Scalar>(size * width_);
    at.after = Buffer<Scalar>(size * width_);
    for (Size place = 0; place < size; ++place) {
      rescale(of(at.before, place), of(current_, at.steps[place].row), Real(1), width_);
    }
    times_own(at, at.before, matrix(0), at.after);
    if (call_.gram.is_given()) {
      at.weighted = Buffer<Scalar>(size * width_);
      times(at.before.data(), size, gram_.data(), at.weighted.data());
    }
    for (Size place = 0; place < size; ++place) {
      Step& step = at.steps[place];
      step.total = real_dot(weighted(at, place), of(at.before, place), width_);
      step.mass = real_dot(of(at.after, place), of(at.after, place), width_);
      step.factor = power_of_two(-(exponent_of(step.mass) >> 1));
      logs_[step.row] += log_ratio(step.mass, step.total);
      if (step.mass > Real{}) {
        rescale(of(current_, step.row), of(at.after, place), step.factor, width_);
      }
    }
    if (call_.is_gradient()) {
      positions_.push_back(std::move(at));
    }
    return true;
  }

  [[nodiscard]] Scalar* weighted(const Position& at, Size place) const {
    return of(at.weighted.exists() ? at.weighted : at.before, place);
  }

  // With y = vA, the term c log ‖y‖² gives y the cotangent 2c y / mass, and the term −c log vGv†
  // gives v the cotangent −2c vG / total. `current_` holds what all later terms give.
  void step_back(Position& at) {
    const auto size = static_cast<Size>(at.steps.size());
    for (Size place = 0; place < size; ++place) {
      const Step& step = at.steps[place];
      const Real twice = Real(2) * weight_of(step.row);
      const Scalar* later = of(current_, step.row);
      const Real own = step.mass > Real{} ? twice / step.mass : Real{};
      combine(of(at.after, place), of(at.after, place), own, later,
              step.factor * clipping(step, later, twice), width_);
    }
    const Buffer<Scalar> pulled(size * width_);
    times_own(at, at.after, adjoint(0), pulled);
    for (Size place = 0; place < size; ++place) {
      const Step& step = at.steps[place];
      const Real slope = step.total > Real{} ? -weight_of(step.row) / step.total : Real{};
      combine(of(current_, step.row), of(pulled, place), Real(1), weighted(at, place),
              Real(2) * slope, width_);
      if (at.weighted.exists()) {
        rescale(of(at.weighted, place), of(at.before, place), slope, width_);
      }
    }
  }

  // An impossible row adds nothing to a gradient.
  [[nodiscard]] Real weight_of(Size row) const {
    return std::isinf(logs_[row]) ? Real{} : cotangent_of(rows_[row]);
  }

  // The factor that cuts the later terms' cotangent, as `_with_bounded_gradient` in Python derives.
  [[nodiscard]] Real clipping(const Step& step, const Scalar* later, Real twice) const {
    Real factor = 1;
    if (call_.clip > 0) {
      harmless(FE_UNDERFLOW, [&] {
        const Real length = real_dot(later, later, width_) * step.mass * step.factor * step.factor;
        const Real most = twice * twice * static_cast<Real>(call_.clip * call_.clip - 1);
        factor = length > most ? square_root(most / length) : factor;
      });
    }
    return factor;
  }

  // Σ v† · cotangent over a symbol's steps, or over all for G. Many positions make one product.
  void add_outer_products(Size symbol) const {
    constexpr Size kSteps = 96;
    const Buffer<Scalar> vectors(kSteps * width_);
    const Buffer<Scalar> cotangents(kSteps * width_);
    const bool is_gram = symbol == call_.states();
    Size held = 0;
    const auto flush = [&] {
      harmless(FE_UNDERFLOW, [&] {
        add_gradient(symbol, outer(vectors.data(), cotangents.data(), held).data(), Real(1));
      });
      held = 0;
    };
    for (const Position& at : positions_) {
      for (Size place = is_gram ? 0 : at.edges[symbol]; place < at.edges[symbol + 1]; ++place) {
        rescale(of(vectors, held), of(at.before, place), Real(1), width_);
        rescale(of(cotangents, held), of(is_gram ? at.weighted : at.after, place), Real(1), width_);
        if (++held == kSteps) {
          flush();
        }
      }
    }
    if (held > 0) {
      flush();
    }
  }

  const std::vector<Size>& rows_;
  std::vector<double> logs_;
  Buffer<Scalar> current_;
  std::vector<Position> positions_;
};

// One row with gaps: ρ ← Σ A†ρA over the symbols that fit, and p = tr ρ / tr ρG.
class MixedRow : public Chain {
 public:
  MixedRow(const SequenceCall& call, Size row) : Chain(call), row_(row), start_(width_) {}

  void run() {
    read_start(row_, start_.data());
    Buffer<Scalar> density = outer(start_.data(), start_.data(), 1);
    double log = 0;
    for (Size number = 0; number < call_.length_of(row_) && std::isfinite(log); ++number) {
      Buffer<Scalar> next = congruence(number, density, matrix(0), nullptr);
      const Real total =
          call_.gram.is_given() ? real_dot(density.data(), gram_.data(), square_) : trace(density);
      const Real mass = trace(next);
      log += log_ratio(mass, total);
      rescale(next.data(), next.data(), factor_for(mass), square_);
      std::swap(density, next);
      if (call_.is_gradient()) {
        steps_.push_back({std::move(next), total, mass});
      }
    }
    if (call_.is_gradient()) {
      steps_.resize(std::isinf(log) ? 0 : steps_.size());  // an impossible row adds nothing
      pull_back(cotangent_of(row_));
    } else {
      write_end(row_, Buffer<Scalar>::zeros(width_).data(), log);  // no vector stands for ρ
    }
  }

 private:
  struct Step {
    Buffer<Scalar> before;
    Real total;
    Real mass;
  };

  static Real factor_for(Real mass) { return power_of_two(-exponent_of(mass)); }

  [[nodiscard]] Real trace(const Buffer<Scalar>& square) const {
    Real sum{};
    for (Size unit = 0; unit < width_; ++unit) {
      sum += square[unit * (width_ + 1)].re;
    }
    return sum;
  }

  // Σ B† M B over the position's symbols, where B is their matrix or its adjoint. With `density`,
  // M is the cotangent Γ of the result, and each matrix A gets the cotangent 2ρAΓ.
  [[nodiscard]] Buffer<Scalar> congruence(Size number, const Buffer<Scalar>& middle,
                                          const Scalar* first_matrix, const Scalar* density) const {
    const Size symbol = call_.symbol(number, row_);
    const Size last = symbol == kNone ? call_.states() - 1 : symbol;
    auto sum = Buffer<Scalar>::zeros(square_);
    const Buffer<Scalar> half(square_);
    for (Size state = std::max<Size>(symbol, 0); state <= last; ++state) {
      const Scalar* own = first_matrix + state * square_;
      times(middle.data(), width_, own, half.data());
      combine(sum.data(), sum.data(), Real(1), outer(own, half.data(), width_).data(), Real(1),
              square_);
      if (density != nullptr) {
        times(matrix(state), width_, middle.data(), half.data());
        add_gradient(state, outer(density, half.data(), width_).data(), Real(2));
      }
    }
    return sum;
  }

  // The Hermitian Γ stands for the change tr(Γ dρ). It gets c I / mass from the term c log tr ρ,
  // and −c G / total from the term −c log tr ρG.
  void pull_back(Real weight) {
    auto cotangent = Buffer<Scalar>::zeros(square_);
    const auto add_identity = [&](Real factor) {
      for (Size unit = 0; unit < width_; ++unit) {
        cotangent[unit * (width_ + 1)].re += factor;
      }
    };
    for (auto number = static_cast<Size>(steps_.size()); number-- > 0;) {
      const Step& step = steps_[number];
      rescale(cotangent.data(), cotangent.data(), factor_for(step.mass), square_);
      add_identity(weight / step.mass);
      cotangent = congruence(number, cotangent, adjoint(0), step.before.data());
      const Real slope = -weight / step.total;
      if (call_.gram.is_given()) {
        combine(cotangent.data(), cotangent.data(), Real(1), gram_.data(), slope, square_);
        add_gradient(call_.states(), step.before.data(), slope);
      } else {
        add_identity(slope);
      }
    }
    const Buffer<Scalar> pulled(width_);  // ρ = v†v, so v gets 2vΓ
    times(start_.data(), 1, cotangent.data(), pulled.data());
    rescale(pulled.data(), pulled.data(), Real(2), width_);
    write_start_gradient(row_, pulled.data());
  }

  Size row_;
  Buffer<Scalar> start_;
  std::vector<Step> steps_;
};

template <class Reader, class Which>
bool read_with(const SequenceCall& call, const Which& rows, std::vector<double>& sums) {
  Reader reader(call, rows);
  if (!stays_in_range([&] { reader.run(); }) && SQUNITARY_BITS != 0) {
    return false;
  }
  reader.add_to(sums);
  return true;
}

// A block of rows with no gap, or one row that has some.
inline bool read_sequences(const SequenceCall& call, const std::vector<Size>& rows,
                           std::vector<double>& sums) {
  return call.has_gap(rows[0]) ? read_with<MixedRow>(call, rows[0], sums)
                               : read_with<PureRows>(call, rows, sums);
}

}  // namespace
}  // namespace squnitary
