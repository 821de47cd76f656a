"""How the benchmarks of the network measure memory."""

import torch

from bench.networks import peak_cpu_bytes


def test_peak_counts_what_is_alive_at_once():
    def work():
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return kept

    assert peak_cpu_bytes(work) == 4 * 1500
