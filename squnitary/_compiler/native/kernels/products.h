// Matrix products. All of them run on one tile of registers, whose right factor lies in lanes.
//
// Three real products make a complex one: of the real parts, of the imaginary parts, and of the
// sums of both. Its error is bounded by the moduli of the terms, as that of four products is.
#pragma once

#include <algorithm>

#include "bands.h"
#include "lookahead.h"
#include "memory.h"
#include "numbers.h"

namespace squnitary {
namespace {

constexpr int kPlanes = kComplex ? 2 + static_cast<int>(SQUNITARY_BITS != 0) : 1;
constexpr int kPanel = 3;  // vectors of the right factor in a tile: 4 × 3 sums fill 16 registers
constexpr Size kWhole = std::numeric_limits<Size>::min() / 2;

// The left factor of a product. With `E = Vector` each lane has a matrix of its own.
template <class E>
struct Factor {
  const E* data;
  Size plane_stride;
  Size rows;
  Size columns;
  Size row_stride;
  Size column_stride = 1;
  bool is_conjugated = false;

  [[nodiscard]] Factor transposed() const {
    return {data, plane_stride, columns, rows, column_stride, row_stride, is_conjugated};
  }
  [[nodiscard]] Factor conjugated() const {
    return {data, plane_stride, rows, columns, row_stride, column_stride, !is_conjugated};
  }
  [[nodiscard]] Factor some_rows(Size first, Size count) const {
    return {data + first * row_stride,
            plane_stride,
            count,
            columns,
            row_stride,
            column_stride,
            is_conjugated};
  }
  // The same entries, row by row, in another shape. There must be no gaps between the rows.
  [[nodiscard]] Factor reshaped(Size new_columns) const {
    return {data, plane_stride, rows * columns / new_columns, new_columns, new_columns};
  }
};

template <class E>
void store_planes(Real* target, Size stride, const Number<E>& value) {
  store(target, value.re);
  if constexpr (kComplex) {
    store(target + stride, imaginary(value));
  }
  if constexpr (kPlanes == 3) {
    store(target + 2 * stride, value.re + imaginary(value));
  }
}

// A factor with memory of its own.
template <class E>
class Planes : public Factor<E> {
 public:
  Planes() : Factor<E>{} {}

  // From `entry(row, column)`, which is asked row by row.
  template <class Entry>
  Planes(Size rows, Size columns, Entry entry) : Planes(rows, columns) {
    Real* target = lanes_of(memory_.data());
    const Size stride = this->plane_stride * kLanesOf<E>;
    for (Size row = 0; row < rows; ++row) {
      for (Size column = 0; column < columns; ++column) {
        store_planes<E>(target + (row * columns + column) * kLanesOf<E>, stride,
                        entry(row, column));
      }
    }
  }

  // From rows that lie `stride` entries apart.
  Planes(const Number<E>* source, Size rows, Size columns, Size stride) : Planes(rows, columns) {
    const Size plane = this->plane_stride * kLanesOf<E>;
    for (Size row = 0; row < rows; ++row) {
      Real* target = lanes_of(memory_.data() + row * columns);
      const Number<E>* own = source + row * stride;
      Size column = 0;
      if constexpr (std::is_same_v<E, Real>) {
        for (; column + kLanes <= columns; column += kLanes) {
          store_planes(target + column, plane, load_lanes(own + column));
        }
      }
      for (; column < columns; ++column) {
        store_planes(target + column * kLanesOf<E>, plane, own[column]);
      }
    }
  }

  [[nodiscard]] Number<E> at(Size row, Size column) const {
    const E* entry = this->data + row * this->columns + column;
    return number(entry[0], kComplex ? entry[this->plane_stride] : E{});
  }

 private:
  // The planes are set off by a few cache lines, or they would compete for the same ones.
  Planes(Size rows, Size columns)
      : Factor<E>{nullptr, rows * columns + 192 / static_cast<Size>(sizeof(E)), rows, columns,
                  columns},
        memory_(kPlanes * this->plane_stride) {
    this->data = memory_.data();
  }

  Buffer<E> memory_;
};

#if SQUNITARY_BITS != 0

template <int kRows, int kVectors>
using Tile = std::array<std::array<Vector, kVectors>, kRows>;

template <int kRows, int kVectors, class E>
[[gnu::always_inline]] inline Tile<kRows, kVectors> real_tile(const Factor<E>& a, const E* left,
                                                              const Vector* right) {
  Tile<kRows, kVectors> sums{};
  const Size row_stride = a.row_stride;
  const Size column_stride = a.column_stride;
#pragma GCC unroll 2
  for (Size remaining = a.columns; remaining > 0; --remaining) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const E entry = left[row * row_stride];
#pragma GCC unroll 3
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] += entry * right[vector];
      }
    }
    left += column_stride;
    right += kPanel;
  }
  return sums;
}

// Rows from `row` on, in tiles of `kRows` and then in smaller ones.
template <int kRows, int kVectors, class E>
[[gnu::noinline]] void multiply_rows(const Factor<E> a, Size row, const Vector* panel,
                                     Lanes* result) {
  const Size panel_plane = a.columns * kPanel;
  Lookahead& lookahead = Lookahead::of_this_thread();
  for (; row + kRows <= a.rows; row += kRows) {
    lookahead.fetch(std::min<Size>(a.columns * kPlanes / 4 + 1, 24));
    const E* left = a.data + row * a.row_stride;
    const auto first = real_tile<kRows, kVectors>(a, left, panel);
    auto second = first;
    auto third = first;
    if constexpr (kComplex) {
      second = real_tile<kRows, kVectors>(a, left + a.plane_stride, panel + panel_plane);
      third = real_tile<kRows, kVectors>(a, left + 2 * a.plane_stride, panel + 2 * panel_plane);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        const Vector real = kComplex ? first[r][v] - second[r][v] : first[r][v];
        result[v * a.rows + row + r] = number(real, third[r][v] - first[r][v] - second[r][v]);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (row < a.rows) {
      multiply_rows<kRows == 6 ? 4 : kRows / 2, kVectors>(a, row, panel, result);
    }
  }
}

// The copies of `fill` and `take` are known to alias nothing, so what they hold stays in registers.
template <class Fill>
[[gnu::noinline]] void fill_column(const Fill& shared, Size column, Vector* next, Size plane) {
  const Fill fill = shared;
  fill(column, [&next, plane](const Lanes& entry) {
    store_planes(lanes_of(next), plane, entry);
    next += kPanel;
  });
}

template <class Take>
[[gnu::noinline]] void take_column(const Take& shared, Size column, const Lanes* entries) {
  const Take take = shared;
  take(column, entries);
}

// a · b, where each of b's `count` columns is a vector of lanes. a's conjugation is left to
// `apply`.
//
// `fill(column, put)` calls `put(entry)` for each entry of that column of b in turn, so a product
// of two nodes is never written out whole. `take(column, entries)` gets that column of the result.
// Only its entries from row `diagonal + column` on are computed, which halves a Hermitian product.
template <class E, class Fill, class Take>
void multiply(const Factor<E>& a, Size count, const Fill& fill, const Take& take,
              Size diagonal = kWhole) {
  const Buffer<Vector> panel(kPlanes * a.columns * kPanel);
  const Buffer<Lanes> result(kPanel * a.rows);
  const Size plane = a.columns * kPanel * kLanes;
  for (Size first = 0; first < count;) {
    const Size vectors = count - first == kPanel + 1 ? 2 : std::min<Size>(kPanel, count - first);
    for (Size vector = 0; vector < vectors; ++vector) {
      fill_column(fill, first + vector, panel.data() + vector, plane);
    }
    const Size row = std::clamp<Size>(diagonal + first, 0, a.rows) / 4 * 4;
    if (vectors == 3) {
      multiply_rows<4, 3>(a, row, panel.data(), result.data());
    } else if (vectors == 2) {
      multiply_rows<6, 2>(a, row, panel.data(), result.data());
    } else {
      multiply_rows<8, 1>(a, row, panel.data(), result.data());
    }
    for (Size vector = 0; vector < vectors; ++vector) {
      for (Size skipped = 0; skipped < row; ++skipped) {
        result[vector * a.rows + skipped] = Lanes{};
      }
      take_column(take, first + vector, result.data() + vector * a.rows);
    }
    first += vectors;
  }
}

#else

// The same for `Wide` numbers, which have no lanes.
template <class Fill, class Take>
void multiply(const Factor<Wide>& a, Size count, const Fill& fill, const Take& take,
              Size /*diagonal*/ = kWhole) {
  const BandedMatrix matrix(a.rows, a.columns, [&a](Size row, Size column) {
    const Wide* entry = a.data + row * a.row_stride + column * a.column_stride;
    return number(entry[0], entry[kComplex ? a.plane_stride : 0]);
  });
  Bands bands(a.columns);
  const Buffer<Lanes> result(a.rows);
  for (Size column = 0; column < count; ++column) {
    fill(column, [&bands](const Lanes& entry) { bands.put(entry); });
    matrix.apply(bands, result.data());
    take(column, result.data());
  }
}

#endif

// The conjugate of a · b is conj(a) · conj(b), so a sign on the way in and out conjugates a.
inline Lanes with_sign(const Lanes& a, Real sign) {
  return number<Vector>(a.re, imaginary(a) * sign);
}

// result[o][m][i] = Σ_k a[m][k] · x[o][k][i], for o < outer and i < inner. With `diagonal`, inner
// is 1, and the entries before m = diagonal + o may be left zero.
template <class E>
void apply(const Factor<E>& a, const Lanes* x, Size outer, Size inner, Lanes* result,
           Size diagonal = kWhole) {
  const Real sign = a.is_conjugated ? -1 : 1;
  const Size rows = a.rows;
  const Size depth = a.columns;
  const auto fill = [=](Size column, const auto& put) {
    const Lanes* source = x + column / inner * depth * inner + column % inner;
    for (Size k = 0; k < depth; ++k) {
      put(with_sign(source[k * inner], sign));
    }
  };
  const auto take = [=](Size column, const Lanes* entries) {
    Lanes* target = result + column / inner * rows * inner + column % inner;
    for (Size m = 0; m < rows; ++m) {
      target[m * inner] = with_sign(entries[m], sign);
    }
  };
  multiply(a, outer * inner, fill, take, diagonal);
}

inline Buffer<Scalar> transposed(const Scalar* source, Size rows, Size columns) {
  Buffer<Scalar> result(rows * columns);
  for (Size row = 0; row < rows; ++row) {
    for (Size column = 0; column < columns; ++column) {
      result[column * rows + row] = source[row * columns + column];
    }
  }
  return result;
}

#if SQUNITARY_BITS != 0
// The same for a single row. The lanes then run along i, or along o if inner is 1.
inline void apply(const Factor<Real>& a, const Scalar* x, Size outer, Size inner, Scalar* result,
                  Size /*diagonal*/ = kWhole) {
  const Real sign = a.is_conjugated ? -1 : 1;
  const Size rows = a.rows;
  const Size depth = a.columns;
  const Size chunks = divide_up(inner, kLanes);
  const auto fill = [=](Size column, const auto& put) {
    const Size first = column % chunks * kLanes;
    const Scalar* source = x + column / chunks * depth * inner + first;
    for (Size k = 0; k < depth; ++k) {
      put(with_sign(load_lanes(source + k * inner, inner - first), sign));
    }
  };
  const auto take = [=](Size column, const Lanes* entries) {
    const Size first = column % chunks * kLanes;
    Scalar* target = result + column / chunks * rows * inner + first;
    for (Size m = 0; m < rows; ++m) {
      store_lanes(target + m * inner, with_sign(entries[m], sign), inner - first);
    }
  };
  if (inner > 1 || outer == 1) {
    multiply(a, outer * chunks, fill, take);
    return;
  }
  const Buffer<Scalar> by_row(rows * outer);
  apply(a, transposed(x, outer, depth).data(), 1, outer, by_row.data());
  std::copy_n(transposed(by_row.data(), rows, outer).data(), rows * outer, result);
}
#endif

// Where the entries of a small matrix of sums go.
struct Target {
  Scalar* data;
  Size row_stride;
  Size column_stride;
};

// Adds a · b to `target`, summed over the lanes too. `fill` and `diagonal` are as in `multiply`.
template <class Fill>
void add_over_lanes(const Factor<Vector>& a, Size count, const Fill& fill, Target target,
                    Size diagonal = kWhole) {
  const Size rows = a.rows;
  const auto take = [=](Size column, const Lanes* entries) {
    const Size start = std::clamp<Size>(diagonal + column, 0, rows) / kLanes * kLanes;
    for (Size first = start; first < rows; first += kLanes) {
      Square<Vector> real;
      Square<Vector> imaginaries;
#pragma GCC unroll 16
      for (Size i = 0; i < kLanes; ++i) {
        const Lanes& entry = entries[std::min(first + i, rows - 1)];
        real[i] = entry.re;
        imaginaries[i] = imaginary(entry);
      }
      std::array<Scalar, kLanes> sums;
      store_lanes(sums.data(), number(sum_each(real), sum_each(imaginaries)));
      Scalar* own = target.data + first * target.row_stride + column * target.column_stride;
      for (Size i = 0; i < std::min(kLanes, rows - first); ++i) {
        own[i * target.row_stride] += sums[i];
      }
    }
  };
  multiply(a, count, fill, take, diagonal);
}

// A matrix whose rows are read a vector of lanes at a time.
template <class E>
struct Rows {
  static constexpr Size kStep = kLanes / kLanesOf<E>;

  const Number<E>* data;
  Size count;
  Size length;
  Real sign = 1;  // −1 conjugates

  [[nodiscard]] Size vectors() const { return divide_up(length, kStep); }

  [[nodiscard]] Lanes at(Size row, Size vector) const {
    if constexpr (kStep == 1) {
      return with_sign(data[row * length + vector], sign);
    } else {
      return with_sign(load_lanes(data + row * length + vector * kStep, length - vector * kStep),
                       sign);
    }
  }

  [[nodiscard]] Planes<Vector> planes() const {
    return {count, vectors(), [*this](Size row, Size vector) { return at(row, vector); }};
  }
};

// target[m][n] += Σ_s a[m][s] · b[n][s], over the lanes too. `a` comes from `Rows::planes`.
template <class E>
void add_dots(const Factor<Vector>& a, const Rows<E>& b, Target target, Size diagonal = kWhole) {
  const auto fill = [b](Size row, const auto& put) {
    for (Size vector = 0; vector < b.vectors(); ++vector) {
      put(b.at(row, vector));
    }
  };
  add_over_lanes(a, b.count, fill, target, diagonal);
}

// AB†, where that is known to be Hermitian.
inline Buffer<Scalar> hermitian_product(const Planes<Vector>& a, const Planes<Vector>& b) {
  const Size size = a.rows;
  auto result = Buffer<Scalar>::zeros(size * size);
  const auto fill = [&b](Size row, const auto& put) {
    const Vector* entries = b.data + row * b.columns;
    const Size plane = kComplex ? b.plane_stride : 0;
    for (Size vector = 0, count = b.columns; vector < count; ++vector) {
      put(number(entries[vector], -entries[plane + vector]));
    }
  };
  add_over_lanes(a, size, fill, {result.data(), size, 1}, 0);
  for (Size row = 0; row < size; ++row) {
    result[row * size + row] = number(result[row * size + row].re, Real{});
    for (Size column = row + 1; column < size; ++column) {
      result[row * size + column] = conjugate(result[column * size + row]);
    }
  }
  return result;
}

// AB, for A (rows, depth) and B (depth, columns).
inline Buffer<Scalar> product(const Scalar* a, const Scalar* b, Size rows, Size depth,
                              Size columns) {
  Buffer<Scalar> result(rows * columns);
  apply(Planes<Real>(a, rows, depth, depth), b, 1, columns, result.data());
  return result;
}

}  // namespace
}  // namespace squnitary
