#include "cpu/search.hpp"

#include "cpu/threads.hpp"

namespace lazygraph::cpu {
namespace {

// Before gathering this many images, one centre is tried alone: it may have too many neighbors.
constexpr double kImagesWorthATrial = 1 << 21;

}  // namespace

void search_structure(const Problem& problem, int32_t structure, Workspace* workspaces, int num_workspaces,
                      const std::function<void(const Selection&, int)>& report) {
    const Layout& layout = problem.layouts[structure];
    const double limit = final_radius(layout, problem.rule);
    Buffer<int32_t>& centres = workspaces[0].centres;
    ImageCloud& cloud = workspaces[0].cloud;

    for (double radius = layout.first_radius; !centres.empty(); radius = grow_radius(radius, limit)) {
        const Round round(problem, cloud, structure, radius);
        refuse_if(check_radius(layout, round.reach), structure);
        if (layout.num_atoms * own_images(layout, radius) > kImagesWorthATrial) {
            Selection unused;
            cloud.gather(problem, structure, {centres[0]}, round.reach);
            select(round, centres[0], workspaces[0], unused);
        }
        cloud.gather(problem, structure, centres, round.reach);
        parallel_runs(num_workspaces, int32_t(centres.size()), kAtomsPerTask,
                      [&](int32_t begin, int32_t end, int worker) {
                          for (int32_t at = begin; at < end; ++at) {
                              Selection selection;
                              select(round, centres[at], workspaces[worker], selection);
                              if (!selection.is_complete)
                                  workspaces[worker].unfinished.push_back(centres[at]);
                              report(selection, worker);
                          }
                      });
        // The order of the centres does not reach the output, so it may depend on the threads.
        centres.clear();
        for (int worker = 0; worker < num_workspaces; ++worker) {
            Buffer<int32_t>& unfinished = workspaces[worker].unfinished;
            centres.insert(centres.end(), unfinished.begin(), unfinished.end());
            unfinished.clear();
        }
    }
}

}  // namespace lazygraph::cpu
