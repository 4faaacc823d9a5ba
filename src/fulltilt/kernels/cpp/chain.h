// Layers that feed one another. Each block of samples goes through all of them on one thread.
#pragma once

#include "layer.h"
#include "threads.h"

// The settings are the threads, the number of layers, and each layer's own. The inputs begin with
// the samples, and then each layer's weight and bias.
class Chain {
 public:
  explicit Chain(const Call& call)
      : call_(call), x_(call.inputs[0]), threads_(call.settings[0]), count_(call.settings[1]) {
    layers_.reserve(count_);
    for (Size i = 0; i < count_; ++i)
      layers_.emplace_back(call.settings + 2 + i * Layer::kSettings, call.inputs[1 + 2 * i]);
    block_ = std::max<Size>(1, kBlockRows / layers_.back().places());
  }

  // The outputs are those of the last layers: one, or all for a gradient to use.
  void forward() {
    pack_weights(false, 0);
    const Size blocks = std::min(x_.rows, rounded_up(divided_up(x_.rows, block_), threads_));
    const Size first_kept = count_ - call_.outputs.size();
    in_tasks(threads_, blocks, [&](Size block) {
      Scratch scratch;
      const Range samples = part(block, blocks, x_.rows);
      Matrix x = cut(x_, samples);
      for (Size i = 0; i < count_; ++i) {
        const Matrix y = i < first_kept ? scratch.take(x.rows, layers_[i].output_size())
                                        : cut(call_.outputs[i - first_kept], samples);
        layers_[i].forward(packed_[i], call_.inputs[2 + 2 * i].at, x, y);
        x = y;
      }
    });
  }

  // The inputs go on with every layer's output, and the gradient of the last. The outputs are the
  // gradients of the samples, of the weights and biases, or of both in that order.
  void backward() {
    const bool of_samples = call_.outputs.size() % 2;
    const std::vector<Matrix> totals(call_.outputs.begin() + of_samples, call_.outputs.end());
    pack_weights(true, !of_samples);
    // Each thread sums over samples of its own, so that the order of the sums is fixed.
    const Size slices = std::min(threads_, x_.rows);
    std::vector<std::vector<Matrix>> sums(slices);
    sums[0] = totals;
    for (Size slice = 1; slice < slices; ++slice)
      for (const Matrix& x : totals) sums[slice].push_back(shared_.take(x.rows, x.columns));
    in_slices(slices, [&](Size slice) {
      const Range own = part(slice, slices, x_.rows);
      const Size blocks = divided_up(own.size(), block_);
      for (Size block = 0; block < blocks; ++block) {
        const Range within = part(block, blocks, own.size());
        go_back({own.begin + within.begin, own.begin + within.end}, of_samples, sums[slice], block);
      }
    });
    if (slices == 1 || totals.empty()) return;
    in_slices(slices, [&](Size slice) {
      for (std::size_t i = 0; i < totals.size(); ++i) {
        const Range own = part(slice, slices, totals[i].size(), 16);
        for (Size other = 1; other < slices; ++other)
          add_to(totals[i].at + own.begin, sums[other][i].at + own.begin, own.size());
      }
    });
  }

 private:
  static Matrix cut(Matrix x, Range rows) { return x.rows_from(rows.begin, rows.size()); }

  void pack_weights(bool backward, Size first_layer) {
    for (const Layer& layer : layers_) packed_.push_back(layer.room_for_weights(shared_, backward));
    in_slices(threads_, [&](Size slice) {
      for (Size i = first_layer; i < count_; ++i)
        if (const Range rows = part(slice, threads_, layers_[i].weight.rows, kWidth); rows.size())
          layers_[i].pack_weights(packed_[i], backward, rows.begin, rows.size());
    });
  }

  void go_back(Range samples, bool of_samples, const std::vector<Matrix>& sums, bool adds) const {
    Scratch scratch;
    const auto output = [&](Size layer) { return cut(call_.inputs[1 + 2 * count_ + layer], samples); };
    Matrix delta = scratch.take(samples.size(), layers_.back().output_size());
    Layer::go_back(layers_.back().activation, output(count_), output(count_ - 1), delta);
    for (Size i = count_ - 1; i >= 0; --i) {
      const Layer& layer = layers_[i];
      const Matrix x = i ? output(i - 1) : cut(x_, samples);
      if (!sums.empty()) layer.weight_gradients(x, delta, sums[2 * i].at, sums[2 * i + 1].at, adds);
      if (i == 0 && !of_samples) break;
      const Matrix earlier = i ? scratch.take(x.rows, x.columns) : cut(call_.outputs[0], samples);
      const Activation activation = i ? layers_[i - 1].activation : Activation::kNone;
      layer.input_gradient(packed_[i], delta, activation, x, earlier);
      delta = earlier;
    }
  }

  const Call& call_;
  const Matrix x_;
  const Size threads_, count_;
  Size block_;
  Scratch shared_;
  std::vector<Layer> layers_;
  std::vector<Panels> packed_;
};
