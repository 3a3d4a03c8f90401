// Multi-band blending of "rgba" frames, through pyramids of eight bytes a pixel.

#include "pixels/blend.cuh"

namespace jax_ext::pixels {
namespace {

// Colours are filtered as floats between 1024 and 2048, with black at kBlack. They share an
// exponent there, so the top of the mantissa is a fixed-point number, and moving two bytes converts
// it. Blended levels overshoot 0..255, and have room for 384 more on either side.
constexpr float kLowest = 1024, kBlack = kLowest + 384, kHighest = 2047;

// Weights fade up to 256-fold with each level away from a mask, and only their ratios count, so
// they are stored as floats. This scale leaves the top two bits of their exponents clear.
constexpr float kWeightScale = 0x1p-71f;

// Four 16-bit fields: R, G and B in steps of 1/32, then the weight with six bits of exponent and
// ten of mantissa. A pixel that is not solid is all zeros.
struct Compact {
  using Real = float;
  using Pixel = Vec<uint32_t, 2>;

  static __device__ Pixel encode(const Sample<float>& sample) {
    const auto rounded = [&](int c) { return __float_as_uint(sample.color[c] + 1.0f / 64); };
    const uint32_t weight = (__float_as_uint(sample.weight) << 3) + 0x8000;
    const Pixel pixel = {__byte_perm(rounded(0), rounded(1), 0x6521),
                         __byte_perm(rounded(2), weight, 0x7621)};
    return sample.solid ? pixel : Pixel{};
  }

  static __device__ Sample<float> decode(const Pixel& pixel) {
    const auto field = [](uint32_t word, int selector) {
      return __uint_as_float(__byte_perm(word, __float_as_uint(kLowest), selector));
    };
    const Color<float> color = {field(pixel[0], 0x7104), field(pixel[0], 0x7324),
                                field(pixel[1], 0x7104)};
    return {color, __uint_as_float((pixel[1] & 0xffff0000u) >> 3), pixel[0] != 0};
  }

  static __device__ Pixel encode_blended(Color<float> color) {
#pragma unroll
    for (int c = 0; c < 3; ++c) color[c] = fminf(fmaxf(color[c], kLowest), kHighest);
    return encode({color, 0, true});
  }
};

// `kAligned`: a run of pixels or masks is one load.
template <bool kAligned>
struct PackedFrames {
  static constexpr int kRun = 4;
  static constexpr int kPixelBytes = 5;
  static constexpr int kResidentBlocks = kAligned ? 5 : 4;
  static constexpr bool kSkips = true;

  struct Run {
    Vec<uint32_t, kRun> pixels;
    uint32_t masks;
  };

  Stack<uint32_t> images;
  Stack<uint8_t> masks;
  int count;
  unsigned frames_per_mask;

  __host__ __device__ Extent extent() const { return images.extent; }

  __device__ int mask_of(int frame, int k) const { return frame / frames_per_mask * count + k; }

  // A byte for each column.
  __device__ uint32_t load_masks(int frame, int k, int y, const Columns<kRun>& columns) const {
    const uint8_t* from = masks.row(mask_of(frame, k), y);
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < (kAligned ? 1 : kRun); ++i) {
      if (!extent().has_row(y) || columns.at[i] < 0) continue;
      const uint8_t* mask = from + columns.at[i];
      bytes |= kAligned ? *reinterpret_cast<const uint32_t*>(mask) : uint32_t{*mask} << 8 * i;
    }
    return bytes;
  }

  __device__ Run load(int frame, int k, int y, const Columns<kRun>& columns) const {
    return {images.load<kAligned>(frame * count + k, y, columns), load_masks(frame, k, y, columns)};
  }

  // Whether image k's mask is 0 all over a patch. Also asks for the mask at row `ahead`.
  __device__ bool masked_out(int frame, int k, int y, const Columns<kRun>& columns,
                             int ahead) const {
    const uint32_t bytes = load_masks(frame, k, y, columns) | load_masks(frame, k, y + 1, columns);
    masks.prefetch<2>(mask_of(frame, k), ahead, columns.at[0]);
    return bytes == 0;
  }

  __device__ void prefetch(int frame, int k, int y, int x) const {
    images.prefetch<2>(frame * count + k, y, x);
  }

  static __device__ Sample<float> sample(const Run& run, int i) {
    const uint32_t pixel = run.pixels[i];
    const bool solid = Rgba::solid(pixel);
    const auto channel = [&](int c) { return bytes_as_float(pixel, c, 1, kBlack); };
    const float weight = static_cast<uint8_t>(run.masks >> 8 * i);
    return {{channel(0), channel(1), channel(2)}, solid ? weight : 0, solid};
  }

  static __device__ Channels<uint32_t, 3> widen(const Run& run, int i) {
    const auto color = pixels::widen(run.pixels[i]);
    return {color[0], color[1], Rgba::solid(run.pixels[i]) ? byte_of(run.masks, i) : 0u};
  }

  static __device__ Totals<float> unpack(const Channels<uint32_t, 3>& sums) {
    const float count = bytes_as_float(sums[1], 2, 2), base = kBlack * count;
    return {bytes_as_float(sums[0], 0, 2) + base, bytes_as_float(sums[1], 0, 2) + base,
            bytes_as_float(sums[0], 2, 2) + base, sums[2] * kWeightScale, count};
  }
};

struct PackedResult {
  using Pixel = uint32_t;
  Stack<Pixel> frames;

  static __device__ Pixel encode(const Color<float>& color, bool covered) {
    const auto level = [&](int c) {
      return __float_as_uint(255 * __saturatef(color[c] * (1.0f / 255) - kBlack / 255) + kIntegers);
    };
    const uint32_t red_green = __byte_perm(level(0), level(1), 0x40);
    return covered ? __byte_perm(red_green, level(2), 0x410) | 255u << 24 : 0;
  }
};

void blend_packed(Call& call) {
  const auto images = stack_of<uint32_t>(call.input("images"));
  const auto masks = stack_of<uint8_t>(call.input("masks"));
  dispatch_bool(images.holds_runs<4>() && masks.holds_runs<4>(), [&](auto aligned) {
    const PackedFrames<aligned> frames = {images, masks,
                                          static_cast<int>(call.input("images").dim(-3)),
                                          static_cast<unsigned>(call.rows())};
    const PackedResult result = {stack_of<uint32_t>(call.output("blended"))};
    Blender<Compact>{call}.blend(frames, result);
  });
}

JAX_EXT_HANDLER(blend_packed);

}  // namespace
}  // namespace jax_ext::pixels
