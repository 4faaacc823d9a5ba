#pragma once

#include "vectors.h"

// In the order of `BY_NAME` in nets/activations.py.
enum class Activation { kNone, kRelu, kTanh, kSwish };

// A ratio of polynomials, fitted on 0 to 9, where its relative error in floats is under 3e-7.
INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats end = splat(9.f);
  x = x > end ? end : x;
  x = x < -end ? -end : x;
  const Floats s = x * x;
  const Floats above =
      (((1.3419825e-8f * s + 2.06612647e-5f) * s + 3.4989962e-3f) * s + 0.133839804f) * s + 1.f;
  const Floats below =
      (((7.8047306e-7f * s + 3.29103858e-4f) * s + 2.58902068e-2f) * s + 0.467173019f) * s + 1.f;
  return x * above / below;
}

template <Activation Kind>
INLINE Floats activated(Floats x) {
  if constexpr (Kind == Activation::kRelu) return x < 0.f ? Floats{} : x;
  if constexpr (Kind == Activation::kTanh) return hyperbolic_tangent(x);
  if constexpr (Kind == Activation::kSwish) return .5f * x * (1.f + hyperbolic_tangent(.5f * x));
  return x;
}

// From the gradient of an activation's `output` to that of its input. Swish never comes here, since
// its slope cannot be read from its output.
INLINE Floats before(Activation kind, Floats gradient, const float* output, Size count) {
  if (kind == Activation::kNone) return gradient;
  const Floats y = load(output, count);
  if (kind == Activation::kRelu) return y > 0.f ? gradient : Floats{};
  return gradient * (1.f - y * y);
}
