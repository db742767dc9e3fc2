// What the kernels share. Each is built with ELEMENT, its tile's sizes, HINTS for the kernel and AHEAD for its loads.
// UNIT is the elements in 16 bytes if every address, stride and width is a multiple of that, and otherwise 1.
#pragma once

#include <cuda_tile.h>

// The compiler knows these by name. Their own headers need libcu++, which pip's nvcc does not bring.
struct __tile_builtin__ __align__(2) __nv_bfloat16 { unsigned short bits; };
struct __tile_builtin__ __align__(2) __half { unsigned short bits; };
struct __tile_builtin__ __align__(4) __nv_tf32 { unsigned bits; };

namespace ct = cuda::tiles;

using bf16 = __nv_bfloat16;
using f16 = __half;
using f32 = float;
using i32 = int;
using i64 = long long;
using Element = ELEMENT;
template <class T, int... Sizes> using Tile = ct::tile<T, ct::shape<Sizes...>>;

#define KERNEL extern "C" HINTS __tile_global__ void

constexpr float LOG2_E = 1.4426950408889634f, LOWEST = -3.4028234663852886e38f, NEG_INF = -__builtin_huge_valf();

__tile__ inline int block() { return int(ct::bid().x); }

template <class T> __tile__ T whole(T size) {
  if constexpr (UNIT > 1) return ct::assume_divisible<UNIT>(size);
  else return size;
}

template <class T> __tile__ T* aligned(T* address) {
  if constexpr (UNIT > 1) return ct::assume_aligned<16>(address);
  else return address;
}

// The positions along an axis of tile number `index`, as a column and as a row.
template <int Size> __tile__ auto down(int index) { return index * Size + ct::iota<Tile<int, Size, 1>>(); }
template <int Size> __tile__ auto across(int index) { return index * Size + ct::iota<Tile<int, 1, Size>>(); }

template <class T> __tile__ auto wide(T indices) { return ct::element_cast<i64>(indices); }
template <int... Sizes> __tile__ auto filled(float value) { return ct::full<Tile<float, Sizes...>>(value); }

// One instruction each, as subnormal results are flushed.
template <class T> __tile__ T power_of_2(T x) { return ct::exp2(x, ct::round_subnormals_to_zero_t{}); }
template <class T> __tile__ T reciprocal(T x) {
  return ct::div(1.0f, x, ct::round_approximate_t{}, ct::round_subnormals_to_zero_t{});
}

// In fp32, with zeros where the mask is false.
template <class Addresses, class Mask> __tile__ auto gather(Addresses at, Mask mask) {
  using Loaded = ct::tile_load_t<Addresses>;
  return ct::element_cast<float>(ct::load_masked(at, mask, ct::zeros<Loaded>()));
}

template <class Addresses, class Values, class Mask> __tile__ void scatter(Addresses at, Values values, Mask mask) {
  ct::store_masked(at, ct::element_cast<Element>(values), mask);
}

// Tiles of a matrix with dense rows. `load_masked` gives zeros past its ends.
template <int Rows, int Columns> __tile__ auto matrix_tiles(Element* data, int rows, int columns, int stride) {
  ct::layout_strided_mapping layout{
      ct::extents{rows, whole(columns)}, ct::extents{whole(stride), ct::integral_constant<1>{}}};
  return ct::partition_view{ct::tensor_span{aligned(data), layout}, ct::shape<Rows, Columns>{}};
}

// The same for two leading axes of such matrices. A tile spans `Layers` of the inner one, and loads as one matrix.
template <int Rows, int Columns, int Layers = 1>
__tile__ auto stack_tiles(Element* data, int outer, int inner, int rows, int columns, int step0, int step1, int step2) {
  ct::layout_strided_mapping layout{
      ct::extents{outer, inner, rows, whole(columns)},
      ct::extents{whole(step0), whole(step1), whole(step2), ct::integral_constant<1>{}}};
  return ct::partition_view{ct::tensor_span{aligned(data), layout}, ct::shape<1, Layers, Rows, Columns>{}};
}

template <int Rows, int Columns, class Stack>
__tile__ auto load_from_stack(Stack stack, int outer, int inner, int row, int column) {
  typename Stack::view_tile_type loaded;
  AHEAD loaded = stack.load_masked(outer, inner, row, column);
  return ct::reshape(loaded, ct::shape<Rows, Columns>{});
}

// A tile kernel takes no struct, so a tensor of four axes is its address and three strides.
#define STRIDED(name) Element* __restrict__ name, int name##_step0, int name##_step1, int name##_step2
#define STEPS(name) name##_step0, name##_step1, name##_step2
