// What NVRTC compiles. The kernels are extern "C", so that the host finds them by their plain names.
#include "cuda/kernels/bins.cu"
#include "cuda/kernels/copy.cu"
#include "cuda/kernels/count.cu"
#include "cuda/kernels/fill.cu"
#include "cuda/kernels/nearest.cu"
#include "cuda/kernels/prepare.cu"
#include "cuda/kernels/symmetry.cu"
#include "cuda/kernels/voronoi.cu"

namespace lazygraph::cuda {

// A kernel whose parameter is not the one that the host passes does not compile.
#define LG_DECLARE(name, Parameter) extern "C" __global__ void name(Parameter);
LG_KERNELS(LG_DECLARE)

}  // namespace lazygraph::cuda
