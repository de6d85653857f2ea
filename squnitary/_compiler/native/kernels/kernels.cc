// The kernels for one type of number. The build compiles this file once for each, and defines:
//
//   SQUNITARY_KERNELS       the name under which jobs.cc finds them
//   SQUNITARY_PARTS         1 for real numbers, and 2 for complex ones
//   SQUNITARY_BITS          32 or 64, or 0 for `Wide`
//   SQUNITARY_VECTOR_BYTES  the size of the CPU's registers
#include "landing.h"
#include "probe.h"
#include "runner.h"
#include "self_test.h"
#include "sequences.h"

namespace squnitary {

extern const Kernels SQUNITARY_KERNELS{
    [](const Call& call, const Job& job, const Threads& threads, Saved& saved) {
      return Runner(call, job, threads, saved).run(saved.bytes);
    },
    land, probe, read_sequences, self_test};

}  // namespace squnitary
