#include "saved.h"

#include <map>
#include <mutex>
#include <random>

#include "memory.h"

namespace squnitary {
namespace {

constexpr Size kMostDroppedBytes = Size{1} << 26;

struct Store {
  std::mutex mutex;
  std::map<std::uint64_t, Saved> by_ticket;
  Size bytes = 0;
  Size dropped_bytes = 0;  // since their pages were last returned
  // Each process starts elsewhere, so that another's tickets find nothing.
  std::uint64_t last_ticket = std::uint64_t{std::random_device()()} << 31;
};

// Never destroyed: at exit, the threads' kept memory goes first.
Store& the_store() {
  static auto* store = new Store();
  return *store;
}

}  // namespace

std::uint64_t keep(Saved saved) {
  if (saved.bytes > kMostSavedBytes) {
    return 0;
  }
  Store& store = the_store();
  const std::lock_guard<std::mutex> lock(store.mutex);
  store.bytes += saved.bytes;
  while (store.bytes > kMostSavedBytes && !store.by_ticket.empty()) {
    store.bytes -= store.by_ticket.begin()->second.bytes;
    store.dropped_bytes += store.by_ticket.begin()->second.bytes;
    store.by_ticket.erase(store.by_ticket.begin());
  }
  // Only forward passes whose gradient never came are dropped, so training does not pay for this.
  if (store.dropped_bytes > kMostDroppedBytes) {
    return_freed_pages();
    store.dropped_bytes = 0;
  }
  store.by_ticket.emplace(++store.last_ticket, std::move(saved));
  return store.last_ticket;
}

void redeem(std::uint64_t ticket, Saved& saved) {
  Store& store = the_store();
  const std::lock_guard<std::mutex> lock(store.mutex);
  const auto found = store.by_ticket.find(ticket);
  if (found != store.by_ticket.end() && found->second.signature == saved.signature) {
    saved = std::move(found->second);
    store.bytes -= saved.bytes;
    store.by_ticket.erase(found);
  }
}

}  // namespace squnitary
