// From images of four planes, such as a stack of frames, to images with their channels last.
#pragma once

#include "memory.h"
#include "threads.h"

// The input is (image, plane, pixel), and the output is (image, pixel * plane).
inline void interleave(const Call& call) {
  const Matrix planes = call.inputs[0], images = call.outputs[0];
  in_slices(call.settings[0], [&](Size slice) {
    const Range own = part(slice, call.settings[0], images.rows);
    for (Size image = own.begin; image < own.end; ++image)
      each_vector(planes.columns, [=](Size i, Size n) {
        const auto plane = [=](Size index) { return load(planes.row(4 * image + index) + i, n); };
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const Floats even = zipped(plane(0), plane(2), half), odd = zipped(plane(1), plane(3), half);
          float* to = images.row(image) + 4 * i + 2 * half * LANES;
          store(to, zipped(even, odd, 0), 4 * n - 2 * half * LANES);
          store(to + LANES, zipped(even, odd, 1), 4 * n - (2 * half + 1) * LANES);
        }
      });
  });
}
