// A layer with factorised noise, for few rows and many weights. Threads share the weights, each is
// read once, and the noisy matrix is never whole in memory.
#pragma once

#include "products.h"
#include "threads.h"

// The settings are the threads, and whether products are reduced. The inputs are the rows, the
// weights' means and spreads as (out, in), and the noise of each input and of each output.
class Noisy {
 public:
  explicit Noisy(const Call& call)
      : call_(call),
        x_(call.inputs[0]),
        mean_(call.inputs[1]),
        spread_(call.inputs[2]),
        before_(call.inputs[3].at),
        after_(call.inputs[4].at),
        threads_(call.settings[0]),
        reduced_(call.settings[1]) {}

  // The output is transposed: (out, rows).
  void forward() const {
    Scratch shared;
    const Panels rows(shared, x_.columns, x_.rows, reduced_);
    in_tasks(threads_, divided_up(x_.rows, LANES), [&](Size task) {
      pack_transposed(x_.rows_from(task * LANES, LANES), rows, task * LANES);
    });
    in_tasks(threads_, divided_up(mean_.rows, kHeight), [&](Size task) {
      Scratch scratch;
      const Matrix result = call_.outputs[0].rows_from(task * kHeight, kHeight);
      const Matrix weights = drawn(task * kHeight, result.rows, {0, x_.columns}, scratch);
      multiply_into(result, left_of(weights, reduced_, scratch), rows, false);
    });
  }

  // The last input is the gradient, as (rows, out). The outputs are the gradients of the rows, of
  // the means and the spreads, or of both in that order.
  void backward() const {
    const Matrix delta = call_.inputs.back();
    if (call_.outputs.size() % 2) input_gradient(delta, call_.outputs[0]);
    if (call_.outputs.size() > 1) weight_gradients(delta, call_.outputs.end()[-2], call_.outputs.back());
  }

 private:
  static constexpr Size kDepth = 32, kMostColumns = 512;

  Matrix drawn(Size top, Size rows, Range columns, Scratch& scratch) const {
    const Matrix weights = scratch.take(rows, columns.size());
    const float* before = before_ + columns.begin;
    for (Size row = 0; row < rows; ++row) {
      const float* mean = mean_.row(top + row) + columns.begin;
      const float* spread = spread_.row(top + row) + columns.begin;
      each_vector(weights.columns, [=, after = after_[top + row]](Size i, Size n) {
        const Floats noise = after * load(before + i, n);
        store(weights.row(row) + i, load(mean + i, n) + load(spread + i, n) * noise);
      });
    }
    return weights;
  }

  void input_gradient(Matrix delta, Matrix result) const {
    const Size tasks = rounded_up(divided_up(x_.columns, kMostColumns), threads_);
    in_tasks(threads_, tasks, [&](Size task) {
      const Range columns = part(task, tasks, x_.columns, kWidth);
      for (Size top = 0; top < mean_.rows && columns.size(); top += kDepth) {
        Scratch scratch;
        const Matrix terms = delta.columns_from(top, kDepth);
        const Panels weights(scratch, terms.columns, columns.size(), reduced_);
        pack(drawn(top, terms.columns, columns, scratch), weights);
        const Left left = left_of(terms, reduced_, scratch);
        multiply_into(result.columns_from(columns.begin, columns.size()), left, weights, top);
      }
    });
  }

  void weight_gradients(Matrix delta, Matrix of_mean, Matrix of_spread) const {
    Scratch shared;
    const Panels inputs(shared, x_.rows, x_.columns, reduced_);
    const Panels outputs(shared, x_.rows, delta.columns, reduced_);
    pack(x_, inputs);
    pack(delta, outputs);
    in_tasks(threads_, divided_up(mean_.rows, kWidth), [&](Size task) {
      const Left panel = outputs.transposed(task * kWidth);
      // One row of tiles at a time, so that the results are written in a few long runs.
      for (Size first = 0; first < panel.rows; first += kHeight) {
        const Size top = task * kWidth + first;
        multiply(panel.rows_from(first, kHeight), inputs,
                 [=, before = before_, after = after_](Size row, Size column, Floats sums, Size count) {
                   const Floats noise = after[top + row] * load(before + column, count);
                   store(of_mean.row(top + row) + column, sums, count);
                   store(of_spread.row(top + row) + column, sums * noise, count);
                 });
      }
    });
  }

  const Call& call_;
  const Matrix x_, mean_, spread_;
  const float *before_, *after_;
  const Size threads_;
  const bool reduced_;
};
