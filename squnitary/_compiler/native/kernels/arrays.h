// The arrays of a call, whatever their type. Their shapes are checked before any kernel runs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

namespace squnitary {

using Size = std::ptrdiff_t;

inline void require(bool condition, const char* message) {
  if (!condition) {
    throw std::invalid_argument(message);
  }
}

inline Size divide_up(Size count, Size step) { return (count + step - 1) / step; }
inline Size round_up(Size count, Size step) { return divide_up(count, step) * step; }

enum class Type : std::uint8_t { kBool, kInt32, kFloat, kDouble };

// A dense array. An axis of length 1 serves every index, as in broadcasting.
struct Array {
  void* data = nullptr;
  Type type = Type::kBool;
  bool is_complex = false;
  std::vector<Size> shape;

  [[nodiscard]] Size size() const {
    Size size = 1;
    for (const Size length : shape) {
      size *= length;
    }
    return size;
  }

  // An array of rank 0 stands for one that the call does not have.
  [[nodiscard]] bool is_given() const { return !shape.empty(); }
  [[nodiscard]] Size parts() const { return is_complex ? 2 : 1; }

  [[nodiscard]] Size entry_bytes() const {
    return type == Type::kBool ? 1 : parts() * (type == Type::kDouble ? 8 : 4);
  }

  // The position of an entry. Indices that are left out at the end count as 0.
  template <class... Indices>
  [[nodiscard]] Size at(Indices... indices) const {
    Size position = 0;
    std::size_t axis = 0;
    for (const Size index : {static_cast<Size>(indices)...}) {
      position = position * shape[axis] + (shape[axis] == 1 ? 0 : index);
      ++axis;
    }
    for (; axis < shape.size(); ++axis) {
      position *= shape[axis];
    }
    return position;
  }

  // How far apart the entries of the last axis lie.
  [[nodiscard]] Size last_stride() const { return shape.back() == 1 ? 0 : 1; }

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }

  [[nodiscard]] double read(Size position, Size part = 0) const {
    if (part >= parts()) {
      return 0;
    }
    const Size index = position * parts() + part;
    return type == Type::kFloat ? as<float>()[index] : as<double>()[index];
  }

  void write(Size position, double real, double imaginary = 0) const {
    for (Size part = 0; part < parts(); ++part) {
      const double value = part == 0 ? real : imaginary;
      if (type == Type::kFloat) {
        as<float>()[position * parts() + part] = static_cast<float>(value);
      } else {
        as<double>()[position * parts() + part] = value;
      }
    }
  }

  // The same, with the type's largest number in place of a larger one. A weight of zero may have
  // any gradient, and an infinite one would spoil every sum that it enters.
  void write_finite(Size position, double real, double imaginary = 0) const {
    const double largest = type == Type::kFloat ? std::numeric_limits<float>::max()
                                                : std::numeric_limits<double>::max();
    write(position, std::clamp(real, -largest, largest), std::clamp(imaginary, -largest, largest));
  }

  void clear(Size position, Size count) const {
    std::memset(as<char>() + position * entry_bytes(), 0, count * entry_bytes());
  }
};

// What one axis of an array must be.
struct Axis {
  Size length;
  bool may_be_shared = false;

  Axis(Size length) : length(length) {}  // NOLINT(google-explicit-constructor)
};

constexpr Size kAnyLength = -1;  // but not 0

// An axis that has this length, or length 1 for all.
inline Axis shared(Size length) {
  Axis axis(length);
  axis.may_be_shared = true;
  return axis;
}

enum class Kind : std::uint8_t { kBool, kInteger, kReal, kNumber };

inline void require_array(const std::string& name, const Array& array, Kind kind,
                          const std::vector<Axis>& axes) {
  const bool is_number = array.type == Type::kFloat || array.type == Type::kDouble;
  const bool has_kind = (kind == Kind::kBool && array.type == Type::kBool) ||
                        (kind == Kind::kInteger && array.type == Type::kInt32) ||
                        (kind == Kind::kReal && is_number && !array.is_complex) ||
                        (kind == Kind::kNumber && is_number);
  if (!has_kind) {
    throw std::invalid_argument(name + " has the wrong type");
  }
  bool fits = array.shape.size() == axes.size();
  for (std::size_t axis = 0; fits && axis < axes.size(); ++axis) {
    const Size length = array.shape[axis];
    fits = length > 0 && (axes[axis].length == kAnyLength || length == axes[axis].length ||
                          (length == 1 && axes[axis].may_be_shared));
  }
  if (!fits) {
    throw std::invalid_argument(name + " has the wrong shape");
  }
}

}  // namespace squnitary
