// Adding and subtracting packed pixels, in any combination of formats.

#include "common/dtypes.cuh"
#include "common/launch.cuh"
#include "pixels/formats.cuh"

namespace jax_ext::pixels {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;

template <typename Op, typename A, typename B, typename Result>
__global__ void __launch_bounds__(kThreads)
    combine_pixels(const uint32_t* __restrict__ a, const uint32_t* __restrict__ b,
                   uint32_t* __restrict__ result, int64_t count) {
  const auto combine = [](uint32_t x, uint32_t y) {
    return Result::pack(Op::apply(A::unpack(x), B::unpack(y)));
  };
  const int64_t first = global_thread() * kRun;
  if (first + kRun > count || !(is_aligned(a) && is_aligned(b) && is_aligned(result))) {
    for (int64_t i = first; i < min(first + kRun, count); ++i) result[i] = combine(a[i], b[i]);
    return;
  }
  const auto left = load_vec<kRun>(a + first), right = load_vec<kRun>(b + first);
  Vec<uint32_t, kRun> run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) run[i] = combine(left[i], right[i]);
  store_vec(result + first, run);
}

template <typename Fn>
void dispatch_format(std::string_view format, Fn&& fn) {
  format == "rgba" ? fn(Rgba{}) : fn(Rgb210{});
}

template <typename Op>
void combine_buffers(Call& call) {
  const Tensor result = call.output("result");
  const auto run = [&](auto a, auto b, auto format) {
    launch(combine_pixels<Op, decltype(a), decltype(b), decltype(format)>,
           {blocks_for(result.size(), kThreads * kRun), kThreads}, call.stream,
           call.input("a").as<uint32_t>(), call.input("b").as<uint32_t>(), result.as<uint32_t>(),
           result.size());
  };
  dispatch_format(call.text("a_format"), [&](auto a) {
    dispatch_format(call.text("b_format"), [&](auto b) {
      if (call.text("result_format") == "rgb210") return run(a, b, Rgb210{});
      call.flag("clamp") ? run(a, b, Rgba{}) : run(a, b, UnclampedRgba{});
    });
  });
}

void pixels_add(Call& call) { combine_buffers<Add>(call); }
void pixels_subtract(Call& call) { combine_buffers<Subtract>(call); }

JAX_EXT_HANDLER(pixels_add);
JAX_EXT_HANDLER(pixels_subtract);

}  // namespace
}  // namespace jax_ext::pixels
