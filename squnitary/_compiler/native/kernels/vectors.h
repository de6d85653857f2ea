// The pure rows of a node: its vectors, and their cotangents.
#pragma once

#include "evidence.h"
#include "products.h"

namespace squnitary {
namespace {

// Each row's largest entry.
inline Buffer<Vector> magnitudes(const Block& block, const Lanes* vectors, Size width) {
  Buffer<Vector> sizes(block.tiles);
  for (Size tile = 0; tile < block.tiles; ++tile) {
    Vector size{};
    for (Size unit = 0; unit < width; ++unit) {
      size = larger(size, magnitude(vectors[tile * width + unit]));
    }
    sizes[tile] = size;
  }
  return sizes;
}

// Move each row's scale into its exponent.
inline void normalise_vectors(const Block& block, Value& value, Size width) {
  const Buffer<Vector> sizes = magnitudes(block, value.vectors.data(), width);
  const Buffer<Vector> factors(block.tiles);
  const Real* size = lanes_of(sizes.data());
  int* exponents = value.exponents.data();
  powers_of_two(block.lanes, lanes_of(factors.data()), [=](Size row) {
    const int shift = exponent_of(size[row]);
    exponents[row] += shift;
    return -shift;
  });
  for (Size tile = 0; tile < block.tiles; ++tile) {
    Lanes* vector = value.vectors.data() + tile * width;
    const Vector factor = factors[tile];
    for (Size unit = 0; unit < width; ++unit) {
      vector[unit] = scale(vector[unit], factor);
    }
  }
}

// For each pure row, 2^(first + second − the node's exponent).
inline Buffer<Vector> factors_into(const Block& block, const Value& value, const int* first,
                                   const int* second) {
  Buffer<Vector> factors(block.tiles);
  const int* own = value.exponents.data();
  const std::uint8_t* status = value.status.data();
  powers_of_two(block.lanes, lanes_of(factors.data()), [=](Size row) {
    return (first[row] + second[row] - own[row]) * (status[row] & kPure);
  });
  return factors;
}

// Shrink the factors where the node's cotangent is beyond its limit.
inline void clip(const Block& block, Size index, const Buffer<Vector>& factors) {
  if (!block.limits.exists()) {
    return;
  }
  const auto sizes =
      magnitudes(block, block.values[index].cotangents.data(), block.node(index).width);
  for (Size tile = 0; tile < block.tiles; ++tile) {
    const Vector limit = block.limits[tile];
    factors[tile] *= sizes[tile] > limit ? limit / sizes[tile] : Vector{} + Real(1);
  }
}

// Some of a term's columns, few enough that their weights and products stay in cache, and the rows
// of the stored weight that read them.
struct Slice {
  bool is_hadamard;
  Size left_width;
  Size right_width;
  Range left;  // units of the operands. A Hadamard product pairs each left one with its own
  Range right;
  Range rows;
  Size first_column;  // in the stored weight
  bool is_first;      // whether no earlier slice gives these rows

  [[nodiscard]] Size per_unit() const { return is_hadamard ? 1 : right.count; }
  [[nodiscard]] Size columns() const { return left.count * per_unit(); }
  [[nodiscard]] bool has_gaps() const { return right.count < right_width; }  // among its columns
};

template <class Body>
void for_slices(const Block& block, const Node& node, const Term& term, const Body& body) {
  constexpr Size kColumns = 64;
  const Size left_width = block.node(term.left).width;
  const Size right_width = block.node(term.right).width;
  const Size stride = term.is_hadamard ? 1 : right_width;  // between two left units' columns
  const auto divide = [&](const Sector& part, Size first_column) {
    const Size step = std::max<Size>(kColumns / (term.is_hadamard ? 1 : part.right.count), 1);
    for (Size done = 0; done < part.left.count; done += step) {
      const Range left{part.left.first + done, std::min(step, part.left.count - done)};
      const Size column = first_column + done * stride;
      body(Slice{term.is_hadamard, left_width, right_width, left, part.right, part.rows, column,
                 column == 0 && node.sectors.empty()});
    }
  };
  for (const Sector& sector : node.sectors) {
    divide(sector, sector.left.first * stride + sector.right.first);
  }
  const Size units = left_width / node.blocks;
  const Size rows = node.block_rows();
  for (Size number = 0; node.sectors.empty() && number < node.blocks; ++number) {
    divide({{number * units, units}, {0, right_width}, {number * rows, rows}}, term.first_column);
  }
}

inline Planes<Real> weight_of_slice(const Scalars& weight, const Node& node, const Slice& slice) {
  const Size stride = node.block_columns();
  const Scalar* first = weight.data() + slice.rows.first * stride + slice.first_column;
  if (!slice.has_gaps()) {
    return {first, slice.rows.count, slice.columns(), stride};
  }
  const Buffer<Scalar> packed(slice.rows.count * slice.columns());
  Scalar* next = packed.data();
  for (Size row = 0; row < slice.rows.count; ++row) {
    for (Size unit = 0; unit < slice.left.count; ++unit) {
      next = std::copy_n(first + row * stride + unit * slice.right_width, slice.right.count, next);
    }
  }
  return {packed.data(), slice.rows.count, slice.columns(), slice.columns()};
}

// One row of a term, with its columns in the lanes. It reads the weight once, as that lies.
inline void add_single_row(Block& block, Size index, const Term& term, const Scalar* weight,
                           Size row, Real factor) {
  const Node& node = block.node(index);
  const Size right_width = block.node(term.right).width;
  const Buffer<Scalar> right(right_width);
  for (Size unit = 0; unit < right_width; ++unit) {
    right[unit] = block.unit(term.right, row, unit);
  }
  const Buffer<Scalar> entries(term.columns);
  for (Size i = 0; i < block.node(term.left).width; ++i) {
    const Scalar left = block.unit(term.left, row, i);
    if (term.is_hadamard) {
      entries[i] = left * right[i];
    }
    for (Size j = 0; !term.is_hadamard && j < right_width; j += kLanes) {
      store_lanes(&entries[i * right_width + j], load_lanes(&right[j], right_width - j) * left,
                  right_width - j);
    }
  }
  const Planes<Vector> product = Rows<Real>{entries.data(), 1, term.columns}.planes();
  for (Size unit = 0; unit < node.width; ++unit) {
    const Rows<Real> own{weight + unit * node.columns + term.first_column, 1, term.columns};
    Lanes sum{};
    for (Size vector = 0; vector < product.columns; ++vector) {
      sum += own.at(0, vector) * product.at(0, vector);
    }
    Lanes& result = block.values[index].vectors[unit];
    set_lane(result, row,
             lane(result, row) +
                 scale(number(sum_of_lanes(sum.re), sum_of_lanes(imaginary(sum))), factor));
  }
}

inline void forward_sum_vectors(Block& block, Size index, const Scalars& weight) {
  const Node& node = block.node(index);
  Value& value = block.values[index];
  const Size width = node.width;
  const Size blocks = node.blocks;
  for (const Term& term : node.terms) {
    const Value& left = block.values[term.left];
    const Value& right = block.values[term.right];
    const auto factors = factors_into(block, value, left.exponents.data(), right.exponents.data());
    if (4 * block.count <= kLanes && term.columns >= 2 * kLanes && node.blocks == 1) {
      std::fill_n(value.vectors.data(), term.first_column == 0 ? width : 0, Lanes{});
      for (Size row = 0; row < block.count; ++row) {
        add_single_row(block, index, term, weight.data(), row, lanes_of(factors.data())[row]);
      }
      continue;
    }
    std::fill_n(value.vectors.data(), node.sectors.empty() ? 0 : block.tiles * width, Lanes{});
    for_slices(block, node, term, [&](const Slice slice) {
      const auto fill = [&left, &right, slice](Size tile, const auto& put) {
        const Lanes* a = left.vectors.data() + tile * slice.left_width;
        const Lanes* b = right.vectors.data() + tile * slice.right_width + slice.right.first;
        for (Size i = slice.left.first; i < slice.left.first + slice.left.count; ++i) {
          const Lanes own = a[i];
          if (slice.is_hadamard) {
            put(own * b[i]);
            continue;
          }
          for (Size j = 0; j < slice.right.count; ++j) {
            put(own * b[j]);
          }
        }
      };
      const auto take = [&value, &factors, width, blocks, slice,
                         first = node.unit_of(slice.rows.first)](Size tile, const Lanes* entries) {
        Lanes* result = value.vectors.data() + tile * width + first;
        const Vector factor = factors[tile];
        for (Size row = 0; row < slice.rows.count; ++row, result += blocks) {
          const Lanes entry = scale(entries[row], factor);
          *result = slice.is_first ? entry : *result + entry;
        }
      };
      multiply(weight_of_slice(weight, node, slice), block.tiles, fill, take);
    });
  }
}

// From the cotangent of a slice of a product to those of its operands, in one tile.
inline void pull_through_product(const Slice slice, const Lanes* __restrict to_product,
                                 const Lanes* __restrict a, const Lanes* __restrict b,
                                 Lanes* __restrict to_a, Lanes* __restrict to_b) {
  for (Size i = slice.left.first; i < slice.left.first + slice.left.count; ++i) {
    const Lanes own = a[i];
    const Size first = slice.is_hadamard ? i : slice.right.first;
    Lanes sum = to_a[i];
    for (Size j = first; j < first + slice.per_unit(); ++j) {
      const Lanes entry = *to_product++;
      sum += entry * b[j];
      to_b[j] = add_product(to_b[j], entry, own);
    }
    to_a[i] = sum;
  }
}

// The cotangents as the left factor of a weight's gradient, (stored rows, tiles).
inline Planes<Vector> weighted_cotangents(const Block& block, const Lanes* cotangents,
                                          const Node& node, const Buffer<Vector>& factors) {
  const Size width = node.width;
  const Buffer<Size> units(width);
  for (Size row = 0; row < width; ++row) {
    units[row] = node.blocks == 1 ? row : node.unit_of(row);
  }
  for (Size tile = 0; tile < block.tiles; ++tile) {
    factors[tile] *= block.row_weights[tile];
  }
  return {width, block.tiles, [=, own = factors.data(), unit = units.data()](Size row, Size tile) {
            return scale(cotangents[tile * width + unit[row]], own[tile]);
          }};
}

// The gradient of a dense Kronecker term from some tiles of rows, with the right operand's units in
// the lanes. With the rows there, each entry would end in a sum across the lanes.
inline void add_gradient_by_units(const Block& block, const Node& node, const Term& term,
                                  const Factor<Vector>& cotangents, Range tiles, Scalar* gradient) {
  const Size left_width = block.node(term.left).width;
  const Size vectors = block.node(term.right).width / kLanes;
  const Size rows = tiles.count * kLanes;
  const Buffer<Scalar> left(left_width * rows);  // (units, rows)
  const Buffer<Lanes> right(vectors * rows);     // (vectors of units, rows)
  for (Size tile = 0; tile < tiles.count; ++tile) {
    const Lanes* a = &block.values[term.left].vectors[(tiles.first + tile) * left_width];
    for (Size unit = 0; unit < left_width; ++unit) {
      store_lanes(&left[unit * rows + tile * kLanes], a[unit]);
    }
    const Lanes* b = &block.values[term.right].vectors[(tiles.first + tile) * vectors * kLanes];
    for (Size vector = 0; vector < vectors; ++vector) {
      transpose_lanes(b + vector * kLanes, &right[vector * rows + tile * kLanes]);
    }
  }
  const auto fill = [a = left.data(), b = right.data(), vectors, rows](Size column,
                                                                       const auto& put) {
    const Scalar* factors = a + column / vectors * rows;
    const Lanes* units = b + column % vectors * rows;
    for (Size row = 0; row < rows; ++row) {
      put(units[row] * factors[row]);
    }
  };
  const auto take = [first = gradient + term.first_column, width = node.width,
                     stride = node.columns](Size column, const Lanes* entries) {
    for (Size unit = 0; unit < width; ++unit) {
      Scalar* target = first + unit * stride + column * kLanes;
      store_lanes(target, load_lanes(target) + entries[unit]);
    }
  };
  // The lanes of the cotangents become the columns of a plain matrix.
  const Factor<Real> by_row{lanes_of(cotangents.data + tiles.first),
                            cotangents.plane_stride * kLanes, node.width, rows, block.lanes};
  multiply(by_row, left_width * vectors, fill, take);
}

inline void add_term_gradient(const Block& block, const Node& node, const Term& term,
                              const Factor<Vector>& cotangents, Scalar* gradient) {
  const bool is_dense = node.blocks == 1 && node.sectors.empty() && !term.is_entrywise();
  if (is_dense && block.node(term.right).width % kLanes == 0) {
    constexpr Size kTiles = 2048 / sizeof(Vector) / kLanes;  // whose panel stays in cache
    for (Size first = 0; first < block.tiles; first += kTiles) {
      const Range tiles{first, std::min(kTiles, block.tiles - first)};
      add_gradient_by_units(block, node, term, cotangents, tiles, gradient);
    }
    return;
  }
  const Lanes* left = block.values[term.left].vectors.data();
  const Lanes* right = block.values[term.right].vectors.data();
  for_slices(block, node, term, [&](const Slice slice) {
    const Size units = slice.has_gaps() ? 1 : slice.left.count;  // whose columns are adjacent
    for (Size done = 0; done < slice.left.count; done += units) {
      const auto fill = [=, tiles = block.tiles](Size column, const auto& put) {
        const Size i = slice.left.first + done + column / slice.per_unit();
        const Size j = slice.is_hadamard ? i : slice.right.first + column % slice.right.count;
        for (Size tile = 0; tile < tiles; ++tile) {
          put(left[tile * slice.left_width + i] * right[tile * slice.right_width + j]);
        }
      };
      Scalar* target = gradient + slice.rows.first * node.block_columns() + slice.first_column;
      add_over_lanes(cotangents.some_rows(slice.rows.first, slice.rows.count),
                     units * slice.per_unit(), fill,
                     {target + done * slice.right_width, node.block_columns(), 1});
    }
  });
}

// `gradient` is null unless the weight's is wanted.
inline void backward_sum_vectors(Block& block, Size index, Scalar* gradient) {
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  const Scalars weight = block.weight(node);
  const Size width = node.width;
  const Lanes* cotangents = value.cotangents.data();
  for (const Term& term : node.terms) {
    const Value& left = block.values[term.left];
    const Value& right = block.values[term.right];
    const auto factors = factors_into(block, value, left.exponents.data(), right.exponents.data());
    clip(block, index, factors);
    // The constant's cotangent goes nowhere.
    const auto unread = Buffer<Lanes>::zeros(2 * block.tiles);
    Lanes* to_left = term.left == kOne ? unread.data() : block.cotangents_of(term.left);
    Lanes* to_right =
        term.right == kOne ? unread.data() + block.tiles : block.cotangents_of(term.right);
    for_slices(block, node, term, [&](const Slice slice) {
      const auto fill = [first = cotangents + node.unit_of(slice.rows.first), width, &factors,
                         rows = slice.rows.count,
                         blocks = node.blocks](Size tile, const auto& put) {
        const Vector factor = factors[tile];
        for (Size row = 0; row < rows; ++row) {
          put(scale(first[tile * width + row * blocks], factor));
        }
      };
      const auto take = [&](Size tile, const Lanes* to_product) {
        const Size a = tile * slice.left_width;
        const Size b = tile * slice.right_width;
        pull_through_product(slice, to_product, left.vectors.data() + a, right.vectors.data() + b,
                             to_left + a, to_right + b);
      };
      multiply(weight_of_slice(weight, node, slice).transposed(), block.tiles, fill, take);
    });
    if (gradient != nullptr) {
      harmless(FE_UNDERFLOW, [&] {
        add_term_gradient(block, node, term, weighted_cotangents(block, cotangents, node, factors),
                          gradient);
      });
    }
  }
}

template <std::size_t... kLane>
Lanes look_up(const Scalar* row, const int* states, std::index_sequence<kLane...> /*lanes*/) {
  return number(Vector{row[states[kLane]].re...}, Vector{imaginary(row[states[kLane]])...});
}

// States that can be looked up in any lane, and a factor of 0 for the lanes that had none.
struct Lookup {
  Buffer<int> states;
  Buffer<Vector> is_known;

  Lookup(const Block& block, const Observations& known)
      : states(block.lanes), is_known(block.tiles) {
    for (Size row = 0; row < block.lanes; ++row) {
      states[row] = std::max(known.states[row], 0);
      lanes_of(is_known.data())[row] = static_cast<Real>(known.states[row] == kNone ? 0 : 1);
    }
  }
};

inline void forward_input_vectors(Block& block, Size index, const Observations& known,
                                  const Scalars& weight) {
  const Node& node = block.node(index);
  Value& value = block.values[index];
  const Size width = node.width;
  std::copy_n(known.exponents.data(), block.lanes, value.exponents.data());
  if (known.functions.exists()) {
    const Planes<Real> planes(weight.data(), width, node.columns, node.columns);
    apply(planes, known.functions.data(), block.tiles, 1, value.vectors.data());
    return;
  }
  const Lookup lookup(block, known);
  for (Size unit = 0; unit < width; ++unit) {
    const Scalar* row = weight.data() + unit * node.columns;
    for (Size tile = 0; tile < block.tiles; ++tile) {
      const Lanes entries =
          look_up(row, &lookup.states[tile * kLanes], std::make_index_sequence<kLanes>());
      value.vectors[tile * width + unit] = scale(entries, lookup.is_known[tile]);
    }
  }
}

inline void add_input_gradient(Block& block, Size index, Scalar* gradient) {
  const Node& node = block.node(index);
  const Value& value = block.values[index];
  const Observations known = observe(block, node.variable);
  const auto factors =
      factors_into(block, value, known.exponents.data(), block.values[kOne].exponents.data());
  clip(block, index, factors);
  harmless(FE_UNDERFLOW, [&] {
    if (known.functions.exists()) {
      const auto fill = [&](Size function, const auto& put) {
        for (Size tile = 0; tile < block.tiles; ++tile) {
          put(known.functions[tile * node.columns + function]);
        }
      };
      add_over_lanes(weighted_cotangents(block, value.cotangents.data(), node, factors),
                     node.columns, fill, {gradient, node.columns, 1});
      return;
    }
    const Lookup lookup(block, known);
    const Buffer<Scalar> by_row(block.lanes);
    for (Size tile = 0; tile < block.tiles; ++tile) {
      factors[tile] *= block.row_weights[tile] * lookup.is_known[tile];
    }
    for (Size unit = 0; unit < node.width; ++unit) {
      for (Size tile = 0; tile < block.tiles; ++tile) {
        store_lanes(&by_row[tile * kLanes],
                    scale(value.cotangents[tile * node.width + unit], factors[tile]));
      }
      Scalar* target = gradient + unit * node.columns;
      const int* states = lookup.states.data();
#pragma GCC unroll 4
      for (Size row = 0; row < block.count; ++row) {
        target[states[row]] += by_row[row];
      }
    }
  });
}

}  // namespace
}  // namespace squnitary
