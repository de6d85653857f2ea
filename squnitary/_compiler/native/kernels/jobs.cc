// Dividing a call into jobs, and running each in the narrowest type that holds its numbers.
//
// A node's units share one exponent, so one that trails far behind the others underflows, though
// later evidence may favour it. The CPU reports every underflow and overflow at no cost. A job that
// had one runs again: after float in double, and after double with an exponent for every number.
#include <algorithm>
#include <array>
#include <cfenv>
#include <numeric>
#include <utility>

#include "call.h"
#include "memory.h"

namespace squnitary {

extern const Kernels kRealFloat, kRealDouble, kRealWide;
extern const Kernels kComplexFloat, kComplexDouble, kComplexWide;

namespace {

constexpr Size kRowsOfAJob = 4096;
constexpr Size kRowsOfAWideJob = 64;
constexpr Size kJobsForEachThread = 4;

const Kernels& kernels_for(const Array& weights, Precision precision) {
  static const std::array real{&kRealFloat, &kRealDouble, &kRealWide};
  static const std::array complex{&kComplexFloat, &kComplexDouble, &kComplexWide};
  return *(weights.is_complex ? complex : real)[precision];
}

Precision precision_of(const Array& weights) {
  return weights.type == Type::kFloat ? kFloat : kDouble;
}

// In the precision that `saved` names, or a wider one.
void run_job(const Call& call, const Job& job, const Threads& threads, Saved& saved) {
  if (kernels_for(call.stacks[0], saved.precision).run(call, job, threads, saved)) {
    return;
  }
  saved.values = nullptr;
  const auto rows = static_cast<Size>(job.rows.size());
  if (saved.precision == kFloat || rows <= kRowsOfAWideJob || call.goal == Goal::kGradient) {
    saved.precision = saved.precision == kFloat ? kDouble : kWide;
    run_job(call, job, threads, saved);
    return;
  }
  // The widest type is slow, so look for the rows that need it. A gradient is a sum over all.
  const auto middle = job.rows.begin() + rows / 2;
  for (const auto& [first, last] :
       {std::pair(job.rows.begin(), middle), {middle, job.rows.end()}}) {
    Saved unused = saved;
    run_job(call, {job.instance, job.component, {first, last}}, threads, unused);
  }
}

void start_job(const Call& call, const Job& job, const Threads& threads) {
  std::uint64_t signature = call.plan.hash + call.rows;
  for (const bool trait : {call.is_unitary, call.is_complete(), call.stacks[0].is_complex}) {
    signature = 3 * signature + static_cast<std::uint64_t>(trait);
  }
  Saved saved{precision_of(call.stacks[0]), signature, nullptr};
  if (!call.tickets.is_given()) {
    run_job(call, job, threads, saved);
    return;
  }
  std::uint64_t ticket = 0;
  void* place = call.tickets.as<std::int32_t>() + call.tickets.at(job.instance);
  if (call.goal == Goal::kGradient) {
    std::memcpy(&ticket, place, sizeof ticket);
    redeem(ticket, saved);
  }
  run_job(call, job, threads, saved);
  if (call.goal == Goal::kRoots) {
    ticket = saved.values ? keep(std::move(saved)) : 0;
    std::memcpy(place, &ticket, sizeof ticket);
  }
}

std::vector<Job> jobs_of(const Call& call) {
  const bool is_whole = call.goal == Goal::kGradient || call.tickets.is_given();
  const auto most_rows = static_cast<std::size_t>(is_whole ? call.rows : kRowsOfAJob);
  std::vector<Job> jobs;
  for (Size instance = 0; instance < call.instances; ++instance) {
    std::vector<Size> open_job(call.components, kNone);
    for (Size row = 0; row < call.rows; ++row) {
      Size component = 0;
      if (call.goal == Goal::kDraws) {
        component = call.choices.as<std::int32_t>()[call.choices.at(instance, row)];
      }
      if (component < 0 || component >= call.components) {
        continue;
      }
      Size& job = open_job[component];
      if (job == kNone || jobs[job].rows.size() == most_rows) {
        job = static_cast<Size>(jobs.size());
        jobs.push_back({instance, component, {}});
      }
      jobs[job].rows.push_back(row);
    }
  }
  return jobs;
}

// Fill the parts of the results that no job writes.
void prepare_results(const Call& call) {
  for (std::size_t stack = 0; stack < call.gradients.size(); ++stack) {
    const Array& gradient = call.gradients[stack];
    prefer_huge_pages(gradient);
    const Stack& used = call.plan.stacks[stack];
    const Size spare = (gradient.shape[1] - used.members) * used.rows * used.columns;
    for (Size instance = 0; spare > 0 && instance < call.instances; ++instance) {
      gradient.clear(gradient.at(instance, used.members), spare);
    }
  }
  if (call.goal == Goal::kGradient) {
    return;
  }
  call.log_norm.clear(0, call.instances);
  prefer_huge_pages(call.by_input);
  prefer_huge_pages(call.unit_exponents);
  if (call.goal == Goal::kChange) {  // a node with no weight has none
    call.by_input.clear(0, call.by_input.size());
  }
  if (call.goal == Goal::kDraws) {
    for (const Array* result : {&call.value, &call.exponent, &call.drawn}) {
      result->clear(0, result->size());
    }
  }
}

// In this precision or a wider one, as `run_job` does.
void read_rows(const SequenceCall& call, const std::vector<Size>& rows, Precision precision,
               std::vector<double>& sums) {
  if (rows.empty() || kernels_for(call.matrices, precision).read(call, rows, sums)) {
    return;
  }
  if (precision == kFloat || rows.size() == 1) {
    read_rows(call, rows, precision == kFloat ? kDouble : kWide, sums);
    return;
  }
  const auto middle = rows.begin() + static_cast<Size>(rows.size()) / 2;
  read_rows(call, {rows.begin(), middle}, precision, sums);
  read_rows(call, {middle, rows.end()}, precision, sums);
}

// Every `step`-th row from `first` on. A row with a gap goes alone, and the others in blocks.
void read_share(const SequenceCall& call, Size first, Size step, std::vector<double>& sums) {
  constexpr Size kMostRows = 512;
  constexpr Size kMostEntries = Size{1} << 22;  // of the vectors that a gradient keeps
  const Size entries = call.is_gradient() ? call.symbols.shape[0] * call.width() : 1;
  const auto size =
      static_cast<std::size_t>(std::clamp<Size>(kMostEntries / entries, 1, kMostRows));
  const Precision precision = precision_of(call.matrices);
  sums.resize(call.is_gradient() ? 2 * call.by_weights.size() : 0);
  std::vector<Size> block;
  for (Size row = first; row < call.symbols.shape[1]; row += step) {
    if (call.has_gap(row)) {
      read_rows(call, {row}, precision, sums);
      continue;
    }
    block.push_back(row);
    if (block.size() == size) {
      read_rows(call, std::exchange(block, {}), precision, sums);
    }
  }
  read_rows(call, block, precision, sums);
}

}  // namespace

// Null if the kernels can trust the CPU's flags, and otherwise why not. See self_test.h.
extern "C" [[gnu::visibility("default")]] const char* squnitary_self_test() {
  std::fenv_t callers;
  std::feholdexcept(&callers);  // so that no overflow traps, and the caller's flags stay
  const char* failure = nullptr;
  for (const Kernels* kernels : {&kRealFloat, &kRealDouble, &kComplexFloat, &kComplexDouble}) {
    failure = failure != nullptr ? failure : kernels->self_test();
  }
  std::fesetenv(&callers);
  return failure;
}

void run(const Call& call, const Threads& all_threads) {
  constexpr double kCostOfHoles = 8;
  constexpr Size kLeastRows = 16;  // fewer cost no less
  prepare_results(call);
  const std::vector<Job> jobs = jobs_of(call);
  const double row_work = call.plan.work * (call.is_complete() ? 1 : kCostOfHoles);
  const auto work_of = [&](const Job& job) {
    return row_work * static_cast<double>(std::max(static_cast<Size>(job.rows.size()), kLeastRows));
  };
  double work = 0;
  for (const Job& job : jobs) {
    work += work_of(job);
  }
  const Threads threads = all_threads.for_work(work);
  const auto count = static_cast<Size>(jobs.size());
  // Many jobs, or small ones, each take one thread. Others divide their own work.
  const bool is_side_by_side =
      count >= kJobsForEachThread * threads.count ||
      (count > 1 && threads.for_work(work / static_cast<double>(count)).count < threads.count);
  Tasks tasks;
  for (const Job& job : jobs) {
    tasks.add([&] { start_job(call, job, is_side_by_side ? Threads() : threads); });
  }
  tasks.run(is_side_by_side ? threads : Threads());
}

void run(const LandingCall& call, const Threads& all_threads) {
  constexpr Size kTasksForEachThread = 16;
  constexpr double kProducts = 4;
  prefer_huge_pages(call.update);
  prefer_huge_pages(call.new_momentum);
  const Array& weights = call.weights;
  const Threads threads =
      all_threads.for_work(kProducts * static_cast<double>(weights.size() * weights.shape[1]));
  const Kernels& kernels = kernels_for(weights, precision_of(weights));
  const Size count = weights.shape[0];
  const Size step = divide_up(count, kTasksForEachThread * threads.count);
  Tasks tasks;
  for (Size first = 0; first < count; first += step) {
    tasks.add([&, first] {
      for (Size matrix = first; matrix < std::min(first + step, count); ++matrix) {
        kernels.land(call, matrix);
      }
    });
  }
  tasks.run(threads);
}

void run(const SequenceCall& call, const Threads& all_threads) {
  const auto work = static_cast<double>(call.symbols.size() * call.width() * call.width());
  const Threads threads = all_threads.for_work(work);
  const Size shares = std::min(threads.count, call.symbols.shape[1]);
  std::vector<std::vector<double>> sums(shares);  // real and imaginary parts in turn
  Tasks tasks;
  for (Size share = 0; share < shares; ++share) {
    tasks.add([&, share] { read_share(call, share, shares, sums[share]); });
  }
  tasks.run(threads);
  for (Size entry = 0; call.is_gradient() && entry < call.by_weights.size(); ++entry) {
    double real = 0;
    double imaginary = 0;
    for (const std::vector<double>& share : sums) {
      real += share[2 * entry];
      imaginary += share[2 * entry + 1];
    }
    call.by_weights.write_finite(entry, real, imaginary);
  }
}

void run(const ProbeCall& call, const Threads& threads) {
  constexpr Size kEntriesOfATask = Size{1} << 16;
  const Kernels& kernels = kernels_for(call.coefficients, precision_of(call.coefficients));
  Tasks tasks;
  Size work = 0;
  Size place = 0;  // in the result, of the first matrix of the stack
  for (Size instance = 0; instance < call.result.shape[0]; ++instance) {
    for (const Array& stack : call.stacks) {
      const Size count = stack.shape[1];
      const Size entries = stack.shape[2] * stack.shape[3];
      const Size step = divide_up(kEntriesOfATask, entries);
      for (Size first = 0; first < count; first += step) {
        tasks.add([&, instance, place, first, last = std::min(first + step, count)] {
          for (Size matrix = first; matrix < last; ++matrix) {
            Size position = 3 * (place + matrix);
            for (const double sum :
                 kernels.probe(call.coefficients, stack, stack.at(instance, matrix))) {
              call.result.write(position++, sum);
            }
          }
        });
      }
      place += count;
      work += count * entries;
    }
  }
  tasks.run(threads.for_work(static_cast<double>(work)));
}

}  // namespace squnitary
