// Searches a structure in rounds of growing radius, until every centre has its selection.
#pragma once

#include <functional>

#include "cpu/selection.hpp"

namespace lazygraph::cpu {

// Reports the selection of each atom in workspaces[0].centres, all of one structure, as
// report(selection, worker), in every round until it is complete. Uses a thread for each workspace.
void search_structure(const Problem& problem, int32_t structure, Workspace* workspaces, int num_workspaces,
                      const std::function<void(const Selection&, int)>& report);

}  // namespace lazygraph::cpu
