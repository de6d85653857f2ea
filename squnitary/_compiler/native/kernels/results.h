// The two ends of a sweep: the root's value and cotangent, and what reaches the inputs.
#pragma once

#include "tiles.h"
#include "vectors.h"

namespace squnitary {
namespace {

inline void write_integer(const Array& array, Size position, int value) {
  array.as<std::int32_t>()[position] = value;
}

// The amplitude of a complete row, and otherwise its mass.
inline Scalar root_value(const Block& block, Size row) {
  const Size root = block.call.plan.root();
  const Value& value = block.values[root];
  if (block.holes == Holes::kNowhere) {
    return block.unit(root, row, 0);
  }
  if (value.is_pure(row)) {
    return number(squared(block.unit(root, row, 0)), Real{});
  }
  if (value.status[row] == kMixed) {
    return number(*value.matrices.of(row), Real{});
  }
  return block.grams != nullptr ? root_value(*block.grams, 0) : scalar(1);
}

inline void write_roots(const Block& block) {
  const Call& call = block.call;
  harmless(kOutOfRange, [&] {
    for (Size row = 0; row < block.count; ++row) {
      const Size position = call.value.at(block.job.instance, block.rows[row]);
      write_scalar(call.value, position, root_value(block, row));
      write_integer(call.exponent, position, block.values[call.plan.root()].exponents[row]);
    }
  });
}

inline void write_log_norm(const Block& grams) {
  const Call& call = grams.call;
  const double exponent = grams.values[call.plan.root()].exponents[0];
  const double mass = std::max(static_cast<double>(root_value(grams, 0).re), 0.0);
  call.log_norm.write(call.log_norm.at(grams.job.instance),
                      std::log(mass) + exponent * std::log(4.0));
}

inline void seed_root(Block& block, Size row, const Scalar& to_vector) {
  const Size root = block.call.plan.root();
  const bool has_vector = block.call.goal != Goal::kEnvironments && block.values[root].is_pure(row);
  if (has_vector) {
    set_lane(block.cotangents_of(root)[row / kLanes], row % kLanes, to_vector);
  } else if (wants_matrix(block, root, row)) {
    *matrix_cotangents_of(block, root).of(row) += to_vector.re;
  }
}

// The cotangent of each row's answer becomes a phase at the root, and the weight of the row.
inline void seed_gradient(Block& block) {
  const Call& call = block.call;
  const Size root = call.plan.root();
  const int degree = block.holes == Holes::kNowhere ? 1 : 2;
  block.row_weights = Buffer<Vector>::zeros(block.tiles);
  for (Size row = 0; row < block.count; ++row) {
    const Size position = call.value.at(block.job.instance, block.rows[row]);
    const double real = call.value.read(position, 0);
    const double imaginary = call.value.read(position, 1);
    const double size = std::hypot(real, imaginary);
    // The answer may have come from a sweep in another precision, with another exponent.
    const int answered =
        call.exponent.as<std::int32_t>()[call.exponent.at(block.job.instance, block.rows[row])];
    const Real factor = power_of_two(degree * (block.values[root].exponents[row] - answered));
    harmless(FE_UNDERFLOW, [&] {
      lanes_of(block.row_weights.data())[row] = static_cast<Real>(size) * factor;
      Scalar phase = size == 0 ? Scalar{} : scalar(real / size, imaginary / size);
      if (degree == 2 && block.values[root].is_pure(row)) {
        phase = scale(conjugate(block.unit(root, row, 0)), Real(2) * phase.re);
      }
      seed_root(block, row, phase);
    });
  }
  if (call.clip > 0 && degree == 1) {
    block.limits = Buffer<Vector>(block.tiles);
    for (Size tile = 0; tile < block.tiles; ++tile) {
      block.limits[tile] =
          magnitude(block.cotangents_of(root)[tile]) * static_cast<Real>(call.clip);
    }
  }
}

inline void seed_log_norm(Block& grams) {
  const Array& cotangent = grams.call.log_norm;
  const Real mass = root_value(grams, 0).re;
  grams.row_weights = Buffer<Vector>::zeros(1);
  lanes_of(grams.row_weights.data())[0] = 1;
  if (mass > Real{}) {
    seed_root(grams, 0,
              scale(read_scalar(cotangent, cotangent.at(grams.job.instance)), Real(1) / mass));
  }
}

// The node's part in the tangent of each row's value. ψ is linear in each weight, so that part is
// the node's cotangent times what the node would be with the tangent in place of its weight. This
// overwrites the node's vectors, which nothing reads once the pass down has reached it.
inline void write_change(Block& block, Size index) {
  const Call& call = block.call;
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  const Array& stack = call.tangents[node.stack];
  const Scalars tangent(stack, block.position(stack, node), node.entries());
  Buffer<Vector> factors;  // an input's vectors come without the node's own scale
  if (node.is_input()) {
    const Observations known = observe(block, node.variable);
    factors =
        factors_into(block, value, known.exponents.data(), block.values[kOne].exponents.data());
    forward_input_vectors(block, index, known, tangent);
  } else {
    forward_sum_vectors(block, index, tangent);
  }
  harmless(FE_UNDERFLOW, [&] {
    const Size first = call.by_input.at(block.job.instance, index);
    for (Size tile = 0; tile < block.tiles; ++tile) {
      Lanes sum{};
      for (Size entry = tile * node.width; entry < (tile + 1) * node.width; ++entry) {
        sum = add_product(sum, value.cotangents[entry], value.vectors[entry]);
      }
      sum = factors.exists() ? scale(sum, factors[tile]) : sum;
      for (Size row = tile * kLanes; row < std::min((tile + 1) * kLanes, block.count); ++row) {
        write_scalar(call.by_input, first + block.rows[row], lane(sum, row % kLanes));
      }
    }
  });
}

// Each unit gets an exponent of its own, since the results may have a narrower type.

inline void write_slopes(Block& block, Size index, const int* root_exponents) {
  const Call& call = block.call;
  const Node& node = block.node(index);
  const Lanes* cotangents = block.cotangents_of(index);
  harmless(kOutOfRange, [&] {
    for (Size row = 0; row < block.count; ++row) {
      const Size position = call.by_input.at(block.job.instance, block.rows[row], node.first_unit);
      const int exponent = root_exponents[row] - block.values[index].exponents[row];
      for (Size unit = 0; unit < node.width; ++unit) {
        const Scalar slope = lane(cotangents[row / kLanes * node.width + unit], row % kLanes);
        const int shift = std::clamp(exponent_of(magnitude(slope)), -kLargestPower, kLargestPower);
        write_scalar(call.by_input, position + unit, scale(slope, unchecked_power_of_two(-shift)));
        write_integer(call.unit_exponents, position + unit, exponent + shift);
      }
    }
  });
}

inline void write_environments(const Block& block, Size index, const int* root_exponents) {
  const Call& call = block.call;
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  const Size width = node.width;
  const Buffer<Real> factors(width);
  harmless(kOutOfRange, [&] {
    for (Size row = 0; row < block.count; ++row) {
      const Size position =
          call.by_input.at(block.job.instance, block.rows[row], node.first_square);
      const Size first_unit =
          call.unit_exponents.at(block.job.instance, block.rows[row], node.first_unit);
      const Real* packed =
          value.matrix_cotangents.exist() ? value.matrix_cotangents.of(row) : nullptr;
      if (packed == nullptr) {
        call.by_input.clear(position, width * width);
        call.unit_exponents.clear(first_unit, width);
        continue;
      }
      for (Size unit = 0; unit < width; ++unit) {
        const int shift = exponent_of(packed[unit * width + unit]) >> 1;
        factors[unit] = unchecked_power_of_two(-shift);
        write_integer(call.unit_exponents, first_unit + unit,
                      root_exponents[row] - value.exponents[row] + shift);
      }
      // Σ G ∘ R is the sum over packed R times packed G, transposed.
      for (Size k = 0; k < width; ++k) {
        for (Size l = 0; l < width; ++l) {
          const Real entry = packed[l * width + k] * factors[k] * factors[l];
          call.by_input.write(position + k * width + l, static_cast<double>(entry));
        }
      }
    }
  });
}

}  // namespace
}  // namespace squnitary
