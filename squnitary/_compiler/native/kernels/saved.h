// What a forward pass leaves for its gradient.
//
// XLA would give such values fresh pages in every step, which cost as much as computing them again.
// So they stay here, in memory that is reused, and XLA carries only a ticket. They are a function
// of the arguments that the gradient gets too, so it computes the same ones if they are gone.
#pragma once

#include <cstdint>
#include <memory>

#include "arrays.h"

namespace squnitary {

constexpr Size kMostSavedBytes = Size{1} << 29;  // in all; past that, the oldest are dropped

enum Precision : std::uint8_t { kFloat, kDouble, kWide };

struct Saved {
  Precision precision;
  std::uint64_t signature;       // of the plan and the shapes that the values belong to
  std::shared_ptr<void> values;  // of a type that only the kernels of that precision know
  Size bytes = 0;                // all that they take from the process
};

// Gives a ticket, or 0 if the values alone are over the limit.
std::uint64_t keep(Saved saved);

// Replaces `saved` with the ticket's entry, if that is still there and has its signature.
void redeem(std::uint64_t ticket, Saved& saved);

}  // namespace squnitary
