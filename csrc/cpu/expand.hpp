// lazygraph._cpu.expand: a fixed basis of a whole batch, in one pass over the output.
#pragma once

#include <nanobind/nanobind.h>

namespace lazygraph::cpu {

void define_expand(nanobind::module_& module);

}  // namespace lazygraph::cpu
