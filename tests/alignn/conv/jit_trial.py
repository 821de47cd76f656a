"""Compiles the convolution's kernels on a driver that runs nothing, and prints what ptxas found as JSON."""

import json
from unittest import mock

from lazygraph.alignn.conv import backends, triton_backend
from tests.emulation.idle_triton import IdleDriver
from tests.engine.kernel_usage import ARCHITECTURES, CONVOLUTIONS, launch_convolutions, triton_usage


def main():
    usages = [usage for number in ARCHITECTURES for usage in triton_usage(number, launch_convolutions)]
    driver, compiled = IdleDriver(ARCHITECTURES[-1]), []
    for num_nodes, num_edges in (5, 11), (16, 32), (2, 1):
        with mock.patch.multiple(backends, _NUM_NODES=num_nodes, _NUM_EDGES=num_edges):
            backends.trial(triton_backend.TRITON, CONVOLUTIONS[0])
        compiled.append(len(driver.loaded))
    print(json.dumps({"usages": usages, "compiled": compiled}))


if __name__ == "__main__":
    main()
