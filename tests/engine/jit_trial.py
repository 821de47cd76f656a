"""Launches the Triton kernels on a driver that runs nothing, and prints what was compiled as JSON."""

import itertools
import json
from collections import Counter
from unittest import mock

import torch
import triton

from lazygraph.engine import line_graph, triplets
from tests.emulation.idle_triton import IdleDriver
from tests.engine.kernel_usage import ARCHITECTURES, launch_features, launch_triplets, triton_usage

# Triton tells apart one, multiples of 16 and other sizes, and addresses that divide by 16 from the rest.
SIZES, OFFSETS = (1, 2, 15, 16, 17, 64, 4096, 100_001), (0, 1)


@triton.jit
def specializing(values, size):
    pass


def main():
    findings = {"usages": [usage for number in ARCHITECTURES for usage in triton_usage(number)]}

    driver = IdleDriver(ARCHITECTURES[-1])
    for size, offset in itertools.product(SIZES, OFFSETS):
        launch_features(size, torch.float32, offset)
        specializing[(1,)](torch.empty(2)[offset:], size)
        for num_triplets in SIZES:
            line_graph.compiled.clear()  # so that the JIT chooses the variant
            launch_triplets(size, num_triplets, torch.float32, torch.int64, offset)
    findings["compiled"] = Counter(kernel.name for kernel in driver.loaded)
    findings["compiled_if_specializing"] = findings["compiled"].pop("specializing")

    line_graph.compiled.clear()
    findings["launches"] = []
    with mock.patch.object(triplets.write_triplets, "run", wraps=triplets.write_triplets.run) as run:
        for _ in range(2):
            launch_triplets(130, 999, torch.float32, torch.int32)
            findings["launches"].append(list(map(describe, driver.last_launch)))
    findings["direct_launches_skip_the_jit"] = run.call_count == 1
    print(json.dumps(findings))


def describe(argument):
    return f"{argument.dtype} {argument.shape}" if isinstance(argument, torch.Tensor) else argument


if __name__ == "__main__":
    main()
