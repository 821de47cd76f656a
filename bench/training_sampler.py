"""How full, how even and how quickly planned BudgetSampler's batches are: python -m bench.training_sampler"""

import time
from itertools import islice

import numpy as np

from bench.real_data import read_data
from bench.training_data import BUILD, twice_the_largest
from lazygraph import BudgetSampler, Structures
from lazygraph.builder import Counts, GraphBuilder

EPOCHS = 5
RANKS = 8
MILLION = 1_000_000
BATCHES_BUILT = 300


class Known(GraphBuilder):
    """Stands in for the builder where the counts are known."""

    def __init__(self, counts: Counts) -> None:
        super().__init__(BUILD.neighbors, BUILD.line_graph)
        self.counts = counts

    def count(self, structures: Structures) -> Counts:
        return self.counts


def fill_and_balance(name: str, structures: Structures) -> None:
    known, budget = Known(BUILD.count(structures)), twice_the_largest(structures)
    triplets = known.counts.num_triplets.numpy()

    def loads(world_size: int) -> np.ndarray:
        """Return the (ranks, steps) shares of the budget over several epochs."""
        ranks: list[list[float]] = []
        for rank in range(world_size):
            sampler = BudgetSampler(structures, known, max_triplets=budget, rank=rank, world_size=world_size)
            ranks.append([])
            for epoch in range(EPOCHS):
                sampler.set_epoch(epoch)
                ranks[-1] += [triplets[batch].sum() / budget for batch in sampler]
        return np.array(ranks)

    one, many = loads(1), loads(RANKS)
    print(
        f"{name}, budget {budget:,}: {one.mean():.1%} full (target 90%), "
        f"{(one > 1).sum() + (many > 1).sum()} over it; with {RANKS} ranks {many.mean():.1%} full, "
        f"busiest over mean {(many.max(axis=0) / many.mean(axis=0)).mean():.3f} (target under 1.1)"
    )


def planning(name: str, structures: Structures) -> None:
    """Times are CPU time. Building is timed on the first batches, which are a random sample."""
    drawn = np.random.default_rng(0).integers(len(structures), size=MILLION)
    known = Known(Counts(*(counts[drawn] for counts in BUILD.count(structures))))
    million, budget = structures[drawn], twice_the_largest(structures)

    times = [time.process_time()]
    sampler = BudgetSampler(million, known, max_triplets=budget)
    times.append(time.process_time())
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        sum(map(len, sampler))
    times.append(time.process_time())
    batches = [million[batch] for batch in islice(sampler, BATCHES_BUILT)]
    start = time.process_time()
    for batch in batches:
        BUILD(batch)
    building = (time.process_time() - start) * len(sampler) / len(batches)
    setup, epoch_time = np.diff(times) / (1, EPOCHS)
    print(
        f"a million {name}: planning an epoch {epoch_time:.2f} s, building it {building:.0f} s, "
        f"{epoch_time / building:.2%} (target under 2%); choosing the length, once, {setup:.2f} s"
    )


def large_batches(structures: Structures) -> None:
    """A deal takes a round for each structure in a batch, so these have the most rounds."""
    drawn = np.random.default_rng(0).integers(len(structures), size=MILLION)
    known, million = Known(Counts(*(counts[drawn] for counts in BUILD.count(structures)))), structures[drawn]
    for size in (1_000, 83_000):
        start = time.process_time()
        sampler = BudgetSampler(
            million, known, max_triplets=size * float(known.counts.num_triplets.double().mean())
        )
        steps = sum(1 for _ in sampler)
        print(
            f"a million in {steps:,} batches, with a budget of {size:,} average ones: "
            f"choosing the length and planning an epoch {time.process_time() - start:.2f} s"
        )


if __name__ == "__main__":
    crystals, mofs = read_data("crystals"), read_data("mofs")
    fill_and_balance("10,000 crystals and 600 MOFs", crystals + mofs)
    fill_and_balance("600 crystals and 600 MOFs", crystals[:600] + mofs)
    planning("crystals", crystals)
    large_batches(crystals)
