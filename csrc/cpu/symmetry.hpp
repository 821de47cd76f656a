// lazygraph._cpu.find_classes and write_classes: the two steps of a reduction by symmetry.
#pragma once

#include <nanobind/nanobind.h>

namespace lazygraph::cpu {

void define_symmetry(nanobind::module_& module);

}  // namespace lazygraph::cpu
