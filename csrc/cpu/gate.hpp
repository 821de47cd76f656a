// lazygraph._cpu.gate_forward and gate_backward: the gating of ALIGNN's convolution, for a block of edges.
#pragma once

#include <nanobind/nanobind.h>

namespace lazygraph::cpu {

void define_gate(nanobind::module_& module);

}  // namespace lazygraph::cpu
