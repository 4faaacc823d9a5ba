// What Python loads: one handler for XLA, which runs the kernel that it is told to.

#include <exception>

#include "chain.h"
#include "noisy.h"
#include "optimiser.h"
#include "planes.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// In the order of `Kernel` in library.py.
constexpr void (*kKernels[])(const Call&) = {
    [](const Call& call) { Chain(call).forward(); },
    [](const Call& call) { Chain(call).backward(); },
    [](const Call& call) { Noisy(call).forward(); },
    [](const Call& call) { Noisy(call).backward(); },
    adam,
    polyak,
    interleave,
};

Matrix matrix_of(const ffi::AnyBuffer& buffer) {
  const Size columns = buffer.dimensions().size() ? buffer.dimensions().back() : 1;
  return {static_cast<float*>(buffer.untyped_data()), Size(buffer.element_count()) / columns, columns};
}

ffi::Error run(ffi::Span<const std::int64_t> settings, ffi::RemainingArgs inputs,
               ffi::RemainingRets outputs) try {
  Call call{settings.begin() + 1, {}, {}};
  call.inputs.reserve(inputs.size());
  call.outputs.reserve(outputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i)
    call.inputs.push_back(matrix_of(*inputs.get<ffi::AnyBuffer>(i)));
  for (std::size_t i = 0; i < outputs.size(); ++i)
    call.outputs.push_back(matrix_of(**outputs.get<ffi::AnyBuffer>(i)));
  kKernels[settings[0]](call);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    handler, run,
    ffi::Ffi::Bind().Attr<ffi::Span<const std::int64_t>>("settings").RemainingArgs().RemainingRets());

extern "C" void limit_helpers(std::int64_t count) { Team::shared().limit = count; }

// Whether both kinds of product and of packing give a known answer, as built on this machine.
extern "C" bool is_sound() {
  constexpr Size kSide = 2 * kWidth + 3;
  Scratch scratch;
  const Matrix x = scratch.take(kSide, kSide), result = scratch.take(kSide, kSide);
  for (Size i = 0; i < x.size(); ++i) x.at[i] = i * i % 23 - 11;
  for (int kind = 0; kind < 4; ++kind) {
    const bool reduced = kind & 1, turned = kind & 2;
    const Panels right(scratch, kSide, kSide, reduced);
    (turned ? pack_transposed : pack)(x, right, 0);
    multiply_into(result, left_of(x, reduced, scratch), right, false);
    for (Size i = 0; i < x.size(); ++i) {
      const Size row = i / kSide, column = i % kSide;
      float sum = 0;
      for (Size k = 0; k < kSide; ++k) sum += x.row(row)[k] * (turned ? x.row(column)[k] : x.row(k)[column]);
      if (sum != result.at[i]) return false;
    }
  }
  return true;
}

#pragma GCC visibility pop
