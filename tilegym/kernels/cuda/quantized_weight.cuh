// A `QuantizedWeight`. The launcher defines SCALE as the scales' type, BLOCK_ROWS as the rows that share a scale, GROUP
// as the *pieces* of 16 bytes in a row that do, NESTED_BLOCK as the scales that share a nested one, and
// whether it HAS_ZEROS, is NESTED, or has scales and zeros that fill WHOLE_WORDS of 4 bytes.
#pragma once
#include "quantized_formats.cuh"

struct Strides {
  i64 expert, row, column;
};

// The codes' strides are in bytes, and the others in elements.
struct Weight {
  const char* codes;
  Strides of_codes;
  const SCALE::Bits* scales;
  Strides of_scales;
  const Format::Zeros* zeros;
  Strides of_zeros;
  const float *codebook, *nested_codebook, *nested_scales, *nested_offset;
  i64 first_row, row_step;
};
