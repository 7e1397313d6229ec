// What every cell has without including anything.
#pragma once

#include <nbgpu/detail/c_library.cuh>
