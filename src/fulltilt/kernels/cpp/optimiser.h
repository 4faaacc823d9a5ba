// Steps over all the arrays of a network in one call. An output may be the memory of its input.
#pragma once

#include <cmath>

#include "memory.h"
#include "threads.h"

// Calls `visit(array, range)` for one thread's part of each of the first outputs.
template <class Visit>
void each_part(const Call& call, Size arrays, Size slice, Visit visit) {
  for (Size i = 0; i < arrays; ++i)
    visit(i, part(slice, call.settings[0], call.outputs[i].size(), 16));
}

inline float norm_of(const Call& call, const Matrix* arrays, Size count) {
  std::vector<double> squares(call.settings[0]);
  in_slices(call.settings[0], [&](Size slice) {
    double total = 0;
    each_part(call, count, slice, [&](Size array, Range range) {
      // Two sums, so that one need not wait for the other.
      Floats sum{}, other{};
      each_vector(range.size(), [&](Size i, Size n) {
        const Floats x = load(arrays[array].at + range.begin + i, n);
        other = std::exchange(sum, other + x * x);
      });
      for (int lane = 0; lane < LANES; ++lane) total += sum[lane] + other[lane];
    });
    squares[slice] = total;
  });
  double total = 0;
  for (const double term : squares) total += term;
  return std::sqrt(total);
}

struct Betas {
  float first, second, one_minus_first, one_minus_second;
};

// As constants, the usual betas let the compiler fuse the same multiply-adds in every version, so a
// seed keeps giving the same weights.
struct UsualBetas {
  static constexpr float first = 0.9f, second = 0.999f;
  static constexpr float one_minus_first = 0.1f, one_minus_second = 0.001f;
};

// The inputs are the weights, the two moments and the gradients, and then the numbers named below.
// The outputs are the first three of those.
template <class Decay>
void adam_with(const Call& call, Decay betas) {
  const Size count = call.outputs.size() / 3;
  const float* numbers = call.inputs.back().at;
  const float steps = numbers[0], rate = numbers[1], epsilon = numbers[2], decay = numbers[3];
  const float max_norm = numbers[4];
  const float norm = max_norm ? norm_of(call, &call.inputs[3 * count], count) : 0;
  const float shrink = norm <= max_norm ? 1 : max_norm / norm;
  const float mean_scale = 1 / (1 - std::pow(betas.first, steps));
  const float square_scale = 1 / (1 - std::pow(betas.second, steps));
  in_slices(call.settings[0], [&](Size slice) {
    each_part(call, count, slice, [&](Size array, Range range) {
      const auto in = [&](Size kind) { return call.inputs[kind * count + array].at + range.begin; };
      const auto out = [&](Size kind) { return call.outputs[kind * count + array].at + range.begin; };
      const float *weights = in(0), *means = in(1), *squares = in(2), *gradients = in(3);
      float *new_weights = out(0), *new_means = out(1), *new_squares = out(2);
      each_vector(range.size(), [=](Size i, Size n) {
        const Floats gradient = shrink * load(gradients + i, n), weight = load(weights + i, n);
        const Floats mean = betas.first * load(means + i, n) + betas.one_minus_first * gradient;
        const Floats square =
            betas.second * load(squares + i, n) + betas.one_minus_second * gradient * gradient;
        const Floats direction = mean_scale * mean / (square_root(square_scale * square) + epsilon);
        store(new_weights + i, weight - rate * (direction + decay * weight), n);
        store(new_means + i, mean, n);
        store(new_squares + i, square, n);
      });
    });
  });
}

inline void adam(const Call& call) {
  const float* numbers = call.inputs.back().at;
  const Betas betas{numbers[5], numbers[6], numbers[7], numbers[8]};
  const bool usual = betas.first == UsualBetas::first && betas.second == UsualBetas::second;
  usual ? adam_with(call, UsualBetas{}) : adam_with(call, betas);
}

// The inputs are a target's arrays, the online ones, and tau, the fraction of the way to move.
inline void polyak(const Call& call) {
  const Size count = call.outputs.size();
  const float tau = *call.inputs.back().at;
  in_slices(call.settings[0], [&](Size slice) {
    each_part(call, count, slice, [&](Size array, Range range) {
      const float* old = call.inputs[array].at + range.begin;
      const float* online = call.inputs[count + array].at + range.begin;
      float* moved = call.outputs[array].at + range.begin;
      each_vector(range.size(), [=](Size i, Size n) {
        const Floats start = load(old + i, n);
        store(moved + i, start + tau * (load(online + i, n) - start), n);
      });
    });
  });
}
