// Cells of a sparse grid, and which of them a convolution links.
#pragma once

#include <numeric>

#include "sparse/route.cuh"

namespace jax_ext::sparse {

struct alignas(16) Cell {
  int32_t batch, at[3];

  __device__ Cell with_x(int32_t x) const { return {batch, {at[0], at[1], x}}; }
  __device__ bool operator==(const Cell& other) const {
    return ((batch ^ other.batch) | (at[0] ^ other.at[0]) | (at[1] ^ other.at[1]) |
            (at[2] ^ other.at[2])) == 0;
  }
};

struct Shape {
  int32_t size[3];

  Shape(const Call& call, std::string_view name) {
    const auto values = call.integers(name);
    std::copy(values.begin(), values.end(), size);
  }
  // A batch that was too large for int32 arrives as INT32_MAX.
  __device__ bool holds(const Cell& cell) const {
    return in_range(cell.batch, INT32_MAX) && in_range(cell.at[0], size[0]) &&
           in_range(cell.at[1], size[1]) && in_range(cell.at[2], size[2]);
  }
};

// A convolution along one axis. Python has checked that no coordinate passes 32 bits.
struct Axis {
  int32_t kernel, stride, padding, dilation, out_size;
  bool transposed;
  int32_t tap_step = 1;         // between the taps through which one input reaches an output
  int32_t out_step = dilation;  // between those outputs

  Axis() = default;
  Axis(int kernel, int stride, int padding, int dilation, int out_size, bool transposed)
      : kernel(kernel),
        stride(stride),
        padding(padding),
        dilation(dilation),
        out_size(out_size),
        transposed(transposed) {
    if (transposed) return;
    tap_step = std::min(kernel, stride / std::gcd(stride, dilation));
    out_step = -dilation / std::gcd(stride, dilation);
  }

  // Where `in` leads through `tap`, which may be outside the grid. Negative if between two cells.
  __device__ int64_t target(int32_t in, int32_t tap) const {
    if (transposed) return int64_t{in} * stride - padding + tap * dilation;
    const uint32_t padded = static_cast<uint32_t>(in) + padding, offset = tap * dilation;
    const uint32_t out = (padded - offset) / stride;
    return padded >= offset && out * stride == padded - offset ? int64_t{out} : -1;
  }

  // The same, with -1 for outside the grid.
  __device__ int32_t output(int32_t in, int32_t tap) const {
    const int64_t out = target(in, tap);
    return out >= 0 && out < out_size ? out : -1;
  }

  struct Link {
    int32_t tap;
    uint32_t out;  // wraps around below zero, which is still outside the grid
  };

  __device__ Link first_link(int32_t in) const {
    for (int32_t tap = 0; tap < tap_step; ++tap) {
      const int64_t out = target(in, tap);
      if (transposed || out >= 0) return {tap, static_cast<uint32_t>(out)};
    }
    return {kernel, 0};
  }

  template <typename Fn>
  __device__ void for_each_link(Link link, Fn visit) const {
#pragma unroll 1
    for (; link.tap < kernel; link.tap += tap_step, link.out += out_step) {
      if (in_range(link.out, out_size)) visit(link.tap, static_cast<int32_t>(link.out));
    }
  }
};

struct Geometry {
  Shape shape, out_shape;
  Axis axes[3];
  int taps = 1;
  int reach = 1;            // the most outputs that one input feeds
  bool is_identity = true;  // each cell leads to itself alone

  // If `reversed`, it leads from the call's outputs to its inputs, through the same taps.
  explicit Geometry(const Call& call, bool reversed = false)
      : shape(call, reversed ? "out_shape" : "shape"),
        out_shape(call, reversed ? "shape" : "out_shape") {
    const Shape kernel(call, "kernel_size"), stride(call, "stride"), padding(call, "padding"),
        dilation(call, "dilation");
    for (int i = 0; i < 3; ++i) {
      axes[i] = Axis(kernel.size[i], stride.size[i], padding.size[i], dilation.size[i],
                     out_shape.size[i], call.flag("transposed") != reversed);
      taps *= axes[i].kernel;
      is_identity &= kernel.size[i] == 1 && stride.size[i] == 1 && padding.size[i] == 0 &&
                     shape.size[i] == out_shape.size[i];
      reach *= ceil_div(axes[i].kernel, axes[i].tap_step);
    }
  }

  // Calls `visit(tap, cell, link)` for each line along x that `in` reaches. `tap` is the line's
  // first, `cell` lacks its x, and `link` is the first along x.
  template <typename Fn>
  __device__ void for_each_line(const Cell& in, Fn visit) const {
    const Axis::Link first[3] = {axes[0].first_link(in.at[0]), axes[1].first_link(in.at[1]),
                                 axes[2].first_link(in.at[2])};
    axes[0].for_each_link(first[0], [&](int tz, int32_t z) {
      axes[1].for_each_link(first[1], [&](int ty, int32_t y) {
        visit((tz * axes[1].kernel + ty) * axes[2].kernel, Cell{in.batch, {z, y, 0}}, first[2]);
      });
    });
  }

  // Calls `visit(tap, cell)` for each output that `in` feeds.
  template <typename Fn>
  __device__ void for_each_output(const Cell& in, Fn visit) const {
    for_each_line(in, [&](int tap, const Cell& line, Axis::Link first) {
      axes[2].for_each_link(first, [&](int tx, int32_t x) { visit(tap + tx, line.with_x(x)); });
    });
  }

  __device__ Cell output(Cell cell, unsigned tap) const {
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      cell.at[i] = axes[i].output(cell.at[i], tap % axes[i].kernel);
      tap /= axes[i].kernel;
    }
    return cell;
  }
};

}  // namespace jax_ext::sparse
