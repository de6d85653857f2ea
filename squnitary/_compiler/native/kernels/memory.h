// Scratch memory. A fresh page costs more than the arithmetic on it, so threads keep some.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "arrays.h"

namespace squnitary {

constexpr Size kAlignment = 64;

void* acquire(Size bytes);
void release(void* memory, Size bytes);

// What a buffer of this size takes from the process, with its rounding and the allocator's share.
Size footprint_of(Size bytes);

// Return what this thread keeps, and all freed pages, to the system. glibc would hold a freed page
// for the thread that first asked for it.
void return_freed_pages();

// Ask for huge pages under a large result that is about to be written for the first time.
void prefer_huge_pages(const Array& array);

// An array of plain data that starts uninitialised.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Size size) : size_(size), data_(static_cast<T*>(acquire(bytes()))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(size_, other.size_);
    std::swap(data_, other.data_);
    return *this;
  }

  ~Buffer() {
    if (data_ != nullptr) {
      release(data_, bytes());
    }
  }

  static Buffer zeros(Size size) {
    Buffer buffer(size);
    std::memset(static_cast<void*>(buffer.data_), 0, buffer.bytes());
    return buffer;
  }

  [[nodiscard]] bool exists() const { return data_ != nullptr; }
  [[nodiscard]] Size size() const { return size_; }
  [[nodiscard]] Size footprint() const { return exists() ? footprint_of(bytes()) : 0; }
  [[nodiscard]] T* data() const { return data_; }
  T& operator[](Size index) const { return data_[index]; }

 private:
  [[nodiscard]] Size bytes() const { return size_ * static_cast<Size>(sizeof(T)); }

  Size size_ = 0;
  T* data_ = nullptr;
};

}  // namespace squnitary
