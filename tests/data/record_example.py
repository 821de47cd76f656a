"""Runs the example that $EXAMPLE names, and saves this rank's weights and the batches that its model saw."""

import importlib
import os

import torch

from lazygraph import Graph

if __name__ == "__main__":
    seen = {True: [], False: []}

    def record(module, inputs):
        if type(module).__name__ == "SmallModel" and isinstance(inputs[0], Graph):
            seen[torch.is_grad_enabled()].append((list(inputs[0].ids), int(inputs[0].num_triplets.sum())))
            first.setdefault("weights", torch.nn.utils.parameters_to_vector(module.parameters()).tolist())

    first = {}
    torch.nn.modules.module.register_module_forward_pre_hook(record)
    model = importlib.import_module(os.environ["EXAMPLE"]).main()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    result = {"trained": seen[True], "held_out": seen[False], "first": first["weights"], "last": weights}
    torch.save(result, f"rank{os.environ.get('LOCAL_RANK', 0)}.pt")
