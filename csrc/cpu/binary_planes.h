// The XNOR convolution of NCHW images with pixels in lanes, so that nothing is transposed.
#pragma once

#include "api/binary.h"

namespace compresslib::binary {

// Whether it can serve, and is quicker than having outputs in lanes.
bool suits_planes(const Convolution&, const Weight&);

// False, with the output unfinished, if the input has a NaN.
bool xnor_planes(Context&, Input, const Convolution&, const Weight&, Output);

}  // namespace compresslib::binary
