// Products of `Wide` matrices, at nearly the speed of doubles.
//
// A *band* of a vector holds its entries that lie within 2^480 of the largest one left. They share
// one exponent, and the product of two such mantissas is still a double. Most vectors have only one
// or two bands, so nearly all the work is a plain product of doubles.
#pragma once

#include <vector>

#include "memory.h"
#include "numbers.h"

namespace squnitary {
namespace {

#if SQUNITARY_BITS == 0

using Plain = Number<double>;

// That of the larger part. A zero's exponent says nothing.
inline std::int64_t leading_exponent(const Scalar& a) {
  const Wide other = imaginary(a);
  if (a.re.mantissa == 0 || other.mantissa == 0) {
    return a.re.mantissa == 0 ? other.exponent : a.re.exponent;
  }
  return std::max(a.re.exponent, other.exponent);
}

// a / 2^exponent.
inline Plain aligned(const Scalar& a, std::int64_t exponent) {
  const auto part = [exponent](Wide x) { return x.mantissa * shrinking(exponent - x.exponent); };
  return number(part(a.re), part(imaginary(a)));
}

// a · 2^exponent.
inline Scalar widened(const Plain& a, std::int64_t exponent) {
  return number(Wide(a.re, exponent), Wide(imaginary(a), exponent));
}

// In doubles, with one exponent for the two parts of each factor.
[[gnu::noinline]] inline Scalar operator*(const Scalar& a, const Scalar& b) {
  const std::int64_t first = leading_exponent(a);
  const std::int64_t second = leading_exponent(b);
  return widened(aligned(a, first) * aligned(b, second), first + second);
}

// A vector that is taken apart into its bands, the largest first.
class Bands {
 public:
  explicit Bands(Size size) : entries_(size) {}

  // The next entry. After a whole vector and the taking of its bands, another may follow.
  void put(const Scalar& value) {
    if (value.re.mantissa != 0 || imaginary(value).mantissa != 0) {
      const std::int64_t exponent = leading_exponent(value);
      entries_[left_++] = {aligned(value, exponent), exponent, count_};
    }
    count_ = count_ + 1 == entries_.size() ? 0 : count_ + 1;
  }

  [[nodiscard]] bool has_more() const { return left_ > 0; }

  // Calls `use(number, mantissa)` for each entry of the next band, and gives the band's exponent.
  template <class Use>
  std::int64_t take(const Use& use) {
    constexpr std::int64_t kBand = 480;
    std::int64_t top = entries_[0].exponent;
    for (Size i = 1; i < left_; ++i) {
      top = std::max(top, entries_[i].exponent);
    }
    const Size count = std::exchange(left_, 0);
    for (Size i = 0; i < count; ++i) {
      const Entry entry = entries_[i];
      if (entry.exponent > top - kBand) {
        use(entry.place, scale(entry.mantissa, shrinking(top - entry.exponent)));
      } else {
        entries_[left_++] = entry;
      }
    }
    return top;
  }

 private:
  struct Entry {
    Plain mantissa;
    std::int64_t exponent;
    Size place;
  };

  Buffer<Entry> entries_;
  Size left_ = 0;
  Size count_ = 0;
};

// A matrix as a sum of levels. Level l holds the l-th band of each row.
class BandedMatrix {
 public:
  template <class At>
  BandedMatrix(Size rows, Size columns, const At& at) : rows_(rows) {
    Bands bands(columns);
    for (Size row = 0; row < rows; ++row) {
      for (Size column = 0; column < columns; ++column) {
        bands.put(at(row, column));
      }
      for (std::size_t level = 0; bands.has_more(); ++level) {
        if (level == levels_.size()) {
          levels_.push_back(
              {Buffer<Plain>::zeros(columns * rows), Buffer<std::int64_t>::zeros(rows)});
        }
        Plain* entries = levels_[level].by_column.data() + row;
        levels_[level].exponents[row] =
            bands.take([=](Size column, const Plain& entry) { entries[column * rows] = entry; });
      }
    }
  }

  // Its product with a vector, which is used up.
  [[gnu::noinline]] void apply(Bands& vector, Scalar* result) const {
    std::fill_n(result, rows_, scalar(0));
    while (vector.has_more()) {
      const auto sums = Buffer<Plain>::zeros(static_cast<Size>(levels_.size()) * rows_);
      const std::int64_t exponent = vector.take([&](Size column, const Plain factor) {
        Plain* sum = sums.data();
        for (const Level& level : levels_) {
          add_multiple(level.by_column.data() + column * rows_, factor, rows_, sum);
          sum += rows_;
        }
      });
      const Plain* sum = sums.data();
      for (const Level& level : levels_) {
        for (Size row = 0; row < rows_; ++row, ++sum) {
          result[row] += widened(*sum, exponent + level.exponents[row]);
        }
      }
    }
  }

 private:
  static void add_multiple(const Plain* __restrict entries, Plain factor, Size count,
                           Plain* __restrict sums) {
    for (Size i = 0; i < count; ++i) {
      sums[i] = add_product(sums[i], entries[i], factor);
    }
  }

  struct Level {
    Buffer<Plain> by_column;
    Buffer<std::int64_t> exponents;  // of each row
  };

  Size rows_;
  std::vector<Level> levels_;
};

#endif

}  // namespace
}  // namespace squnitary
