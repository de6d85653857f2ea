// The entry points for XLA's foreign function interface.
#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <thread>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace squnitary {
namespace {

Array array_of(const ffi::AnyBuffer& buffer) {
  Array array;
  array.data = buffer.untyped_data();
  array.shape.assign(buffer.dimensions().begin(), buffer.dimensions().end());
  const ffi::DataType type = buffer.element_type();
  array.is_complex = type == ffi::C64 || type == ffi::C128;
  if (type == ffi::F32 || type == ffi::C64) {
    array.type = Type::kFloat;
  } else if (type == ffi::F64 || type == ffi::C128) {
    array.type = Type::kDouble;
  } else {
    require(type == ffi::S32 || type == ffi::PRED, "an array has a type that no kernel reads");
    array.type = type == ffi::S32 ? Type::kInt32 : Type::kBool;
  }
  return array;
}

std::vector<Array> arrays_of(const ffi::RemainingArgs& arguments) {
  std::vector<Array> arrays;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const auto buffer = arguments.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), "an argument is no array");
    arrays.push_back(array_of(buffer.value()));
  }
  return arrays;
}

std::vector<Array> arrays_of(const ffi::RemainingRets& results) {
  std::vector<Array> arrays;
  for (std::size_t index = 0; index < results.size(); ++index) {
    auto buffer = results.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), "a result is no array");
    arrays.push_back(array_of(*buffer.value()));
  }
  return arrays;
}

// jaxlib is not built with ThreadSanitizer, which therefore cannot see how XLA orders work. Under
// it, tasks run on threads of their own, and a call follows all calls that have ended. Calls that
// overlap stay unordered, so races between them are still found.
#ifdef __SANITIZE_THREAD__
constexpr bool kWatchesThreads = true;
#else
constexpr bool kWatchesThreads = false;
#endif

void show_order_of_calls(std::memory_order order) {
  static std::atomic<int> meeting_point = 0;
  if (kWatchesThreads) {
    meeting_point.fetch_add(0, order);
  }
}

Threads threads_of(ffi::ThreadPool& pool) {
  return {std::max<Size>(pool.num_threads(), 1), [&pool](std::function<void()> work) {
            if (kWatchesThreads) {
              std::thread(std::move(work)).detach();
            } else {
              pool.Schedule(std::move(work));
            }
          }};
}

template <class Work>
ffi::Error guarded(const Work& work) {
  try {
    show_order_of_calls(std::memory_order_acquire);
    work();
    show_order_of_calls(std::memory_order_release);
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "squnitary's kernels ran out of memory"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("squnitary's kernels: ") + error.what());
  }
  return ffi::Error::Success();
}

// `counts` holds the goal, then the numbers of instances, rows and components.
ffi::Error sweep(ffi::ThreadPool pool, ffi::Span<const std::int64_t> plan,
                 ffi::Span<const std::int64_t> counts, bool is_unitary, bool to_observed,
                 double clip, ffi::Span<const double> nodes, ffi::Span<const double> weights,
                 ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return guarded([&] {
    require(counts.size() == 4, "the call needs four counts");
    require(0 <= counts[0] && counts[0] <= static_cast<int>(Goal::kDraws), "the goal is unknown");
    Options options{static_cast<Goal>(counts[0]),
                    counts[1],
                    counts[2],
                    counts[3],
                    is_unitary,
                    to_observed,
                    clip,
                    {nodes.begin(), nodes.end()},
                    {weights.begin(), weights.end()}};
    const Call call(std::move(options), Plan(plan.begin(), static_cast<Size>(plan.size())),
                    arrays_of(arguments), arrays_of(results));
    run(call, threads_of(pool));
  });
}

ffi::Error landing(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return guarded(
      [&] { run(LandingCall(arrays_of(arguments), arrays_of(results)), threads_of(pool)); });
}

ffi::Error probe(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return guarded(
      [&] { run(ProbeCall(arrays_of(arguments), arrays_of(results)), threads_of(pool)); });
}

ffi::Error sequences(ffi::ThreadPool pool, double clip, ffi::RemainingArgs arguments,
                     ffi::RemainingRets results) {
  return guarded(
      [&] { run(SequenceCall(clip, arrays_of(arguments), arrays_of(results)), threads_of(pool)); });
}

}  // namespace
}  // namespace squnitary

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(squnitary_sweep, squnitary::sweep,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<ffi::Span<const std::int64_t>>("plan")
                                  .Attr<ffi::Span<const std::int64_t>>("counts")
                                  .Attr<bool>("unitary")
                                  .Attr<bool>("to_observed")
                                  .Attr<double>("clip")
                                  .Attr<ffi::Span<const double>>("panel_nodes")
                                  .Attr<ffi::Span<const double>>("panel_weights")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    squnitary_landing, squnitary::landing,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    squnitary_probe, squnitary::probe,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    squnitary_sequences, squnitary::sequences,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<double>("clip").RemainingArgs().RemainingRets());

#pragma GCC visibility pop
