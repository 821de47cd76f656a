// The C++ back end of ALIGNN's layers, for a chunk of edges or nodes. See lazygraph/alignn/conv/gating.py.
#pragma once

#include <nanobind/nanobind.h>

namespace lazygraph::cpu {

void define_gate(nanobind::module_& module);

}  // namespace lazygraph::cpu
