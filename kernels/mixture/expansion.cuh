// Diagonal Gaussians as a float64 matrix product. With z = (x - centre) * scale, a component's
// squared distance from a row is linear in the features (z, z^2), plus its *reach*: its own squared
// distance from the centre. A product takes 16 components, by 4 columns' 8 features.

#pragma once

#include "common/tensor_cores64.cuh"
#include "mixture/window.cuh"

constexpr int kStepColumns = 4;
using Coefficients = Vector<double, 4>;  // a lane's part of the left operand
