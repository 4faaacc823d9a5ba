// One convolution, on a few samples. A dense layer is that of an image of one pixel.
#pragma once

#include "activations.h"
#include "products.h"

// Rows whose activations stay in the cache from one layer to the next.
constexpr Size kBlockRows = 128;

class Layer {
 public:
  static constexpr Size kSettings = 7;

  Layer(const std::int64_t* settings, Matrix weight)
      : weight(weight),
        activation(Activation(settings[0])),
        reduced_(settings[1]),
        outputs_first_(settings[2]),
        height_(settings[3]),
        width_(settings[4]),
        kernel_(settings[5]),
        stride_(settings[6]),
        inputs_(outputs_first_ ? weight.columns : weight.rows),
        outputs_(outputs_first_ ? weight.rows : weight.columns),
        channels_(inputs_ / (kernel_ * kernel_)),
        across_((width_ - kernel_) / stride_ + 1),
        places_(across_ * ((height_ - kernel_) / stride_ + 1)) {
    if (is_dense()) return;
    // A patch is made of square tiles of one stride, and a tile of lines of pixels.
    for (Size top = 0; top < kernel_; top += stride_)
      for (Size left = 0; left < kernel_; left += stride_)
        for (Size y = top; y < top + stride_; ++y) lines_.push_back((y * width_ + left) * channels_);
  }

  const Matrix weight;
  const Activation activation;

  Size places() const { return places_; }
  Size outputs() const { return outputs_; }
  Size input_size() const { return height_ * width_ * channels_; }
  Size output_size() const { return places_ * outputs_; }

  Panels room_for_weights(Scratch& scratch, bool backward) const {
    const bool as_stored = outputs_first_ == backward;
    if (as_stored ? is_read_in_place(weight) : !backward && is_narrow()) return Panels(weight);
    return {scratch, backward ? outputs_ : inputs_, backward ? inputs_ : outputs_, reduced_};
  }

  void pack_weights(const Panels& to, bool backward, Size first, Size count) const {
    if (!to.packed) return;
    (outputs_first_ == backward ? pack : pack_transposed)(weight.rows_from(first, count), to, first);
  }

  void forward(const Panels& weights, const float* bias, Matrix x, Matrix y) const {
    const Matrix all{y.at, x.rows * places_, outputs_};
    for (Size first = 0, step = rows_at_once(all.rows); first < all.rows; first += step) {
      Scratch scratch;
      const Matrix rows = all.rows_from(first, step);
      constexpr std::array kinds{&activate<Activation::kNone>, &activate<Activation::kRelu>,
                                 &activate<Activation::kTanh>, &activate<Activation::kSwish>};
      kinds[std::size_t(activation)](*this, patches(x, first, rows.rows, scratch), weights, bias, rows);
    }
  }

  // `delta` is the gradient of the sums, before the activation.
  void weight_gradients(Matrix x, Matrix delta, float* of_weight, float* of_bias, bool adds) const {
    const Matrix all{delta.at, x.rows * places_, outputs_};
    const Matrix result{of_weight, weight.rows, weight.columns};
    if (!adds) std::fill_n(of_bias, outputs_, 0.f);
    for (Size first = 0, step = rows_at_once(all.rows); first < all.rows; first += step) {
      Scratch scratch;
      const Matrix rows = all.rows_from(first, step);
      const Matrix cut = patches(x, first, rows.rows, scratch);
      const Panels left = operand(outputs_first_ ? rows : cut, true, scratch);
      const Panels right = operand(outputs_first_ ? cut : rows, false, scratch);
      for (Size top = 0; top < result.rows; top += kWidth)
        multiply_into(result.rows_from(top, kWidth), left.transposed(top), right, adds || first);
      add_column_sums(rows, of_bias);
    }
  }

  // Goes back through the `earlier` activation too, whose output is `x`.
  void input_gradient(const Panels& weights, Matrix delta, Activation earlier, Matrix x,
                      Matrix result) const {
    if (is_dense()) {
      Scratch scratch;
      return multiply(left_of(delta, reduced_, scratch), weights,
                      [=](Size row, Size column, Floats sums, Size count) {
                        const Floats back = before(earlier, sums, x.row(row) + column, count);
                        store(result.row(row) + column, back, count);
                      });
    }
    const Matrix all{delta.at, x.rows * places_, outputs_};
    std::fill_n(result.at, result.size(), 0.f);
    for (Size first = 0, step = rows_at_once(all.rows); first < all.rows; first += step) {
      Scratch scratch;
      const Matrix rows = all.rows_from(first, step), cut = scratch.take(rows.rows, inputs_);
      multiply_into(cut, left_of(rows, reduced_, scratch), weights, false);
      each_line(result, first, cut, [](float* pixels, float* line, Size n) { add_to(pixels, line, n); });
    }
    go_back(earlier, result, x, result);
  }

  static void go_back(Activation kind, Matrix gradient, Matrix output, Matrix result) {
    each_vector(result.size(), [=](Size i, Size n) {
      store(result.at + i, before(kind, load(gradient.at + i, n), output.at + i, n), n);
    });
  }

 private:
  static constexpr Size kPatchValues = 32 * 1024, kNearestCacheValues = 8 * 1024;

  template <Activation Kind>
  static void activate(const Layer& layer, Matrix x, const Panels& weights, const float* bias, Matrix y) {
    if (layer.is_narrow()) {
      for (Size top = 0; top < x.rows; top += LANES)
        for (Size output = 0; output < y.columns; ++output) {
          const Matrix rows = x.rows_from(top, LANES);
          const Floats found = activated<Kind>(dot_products(rows, layer.weight.row(output)) + bias[output]);
          for (Size i = 0; i < rows.rows; ++i) y.row(top + i)[output] = found[i];
        }
      return;
    }
    Scratch scratch;
    multiply(left_of(x, layer.reduced_, scratch), weights, [=](Size row, Size column, Floats sums, Size count) {
      store(y.row(row) + column, activated<Kind>(sums + load(bias + column, count)), count);
    });
  }

  static void add_column_sums(Matrix x, float* to) {
    each_vector(x.columns, [=](Size i, Size n) {
      Floats even{}, odd{};
      for (Size row = 0; row < x.rows; row += 2) {
        even += load(x.row(row) + i, n);
        if (row + 1 < x.rows) odd += load(x.row(row + 1) + i, n);
      }
      store(to + i, load(to + i, n) + even + odd, n);
    });
  }

  bool is_dense() const { return height_ * width_ == 1; }
  bool is_narrow() const { return outputs_first_ && !reduced_ && outputs_ <= LANES / 2; }

  // Packing pays only for floats that are read many times, and do not stay in the nearest cache.
  bool is_read_in_place(Matrix x, bool by_words = false) const {
    const bool is_cheap = std::min(inputs_, outputs_) <= kWidth || x.size() <= kNearestCacheValues;
    return !reduced_ && is_cheap && (by_words || x.columns % LANES == 0);
  }

  Panels operand(Matrix x, bool by_words, Scratch& scratch) const {
    if (is_read_in_place(x, by_words)) return Panels(x);
    const Panels packed(scratch, x.rows, x.columns, reduced_);
    pack(x, packed);
    return packed;
  }

  Size rows_at_once(Size rows) const {
    const Size most = is_dense() ? rows : std::clamp<Size>(kPatchValues / inputs_, 32, kBlockRows);
    return divided_up(rows, divided_up(rows, most));
  }

  Matrix patches(Matrix x, Size first, Size count, Scratch& scratch) const {
    if (is_dense()) return x.rows_from(first, count);
    const Matrix cut = scratch.take(count, inputs_);
    each_line(x, first, cut, [](float* pixels, float* line, Size length) {
      // What spills past a short line is overwritten by the next. A long one's end is copied twice.
      if (length < LANES) return store(line, load(pixels, length));
      for (Size i = 0; i < length - LANES; i += LANES) store(line + i, load(pixels + i));
      store(line + length - LANES, load(pixels + length - LANES));
    });
    return cut;
  }

  template <class Visit>
  void each_line(const Matrix images, Size first, const Matrix patches, Visit visit) const {
    const Size length = stride_ * channels_, pitch = stride_ * width_ * channels_;
    const Size across = across_, down = places_ / across, *begin = lines_.data();
    const Size* end = begin + lines_.size();
    Size sample = first / places_, y = first % places_ / across, x = first % across;
    for (float *line = patches.at, *last = line + patches.size(); line != last;) {
      float* corner = images.row(sample) + y * pitch + x * length;
      for (const Size* at = begin; at != end; ++at, line += length) visit(corner + *at, line, length);
      if (++x == across) x = 0, ++y;
      if (y == down) y = 0, ++sample;
    }
  }

  const bool reduced_, outputs_first_;
  const Size height_, width_, kernel_, stride_, inputs_, outputs_, channels_, across_, places_;
  // Where each line of a patch starts, from its corner.
  std::vector<Size> lines_;
};
