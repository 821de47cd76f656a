"""Threads, forks and long runs."""

import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, StructureError
from lazygraph.structures import concatenate
from tests.engine.checks import assert_identical, tensors_of
from tests.samples import mixed_batch, single


def batches(count):
    """Large enough for the thread pool and for recycled memory, and all of different sizes."""
    return [mixed_batch(seed, sizes=[20 + 3 * seed] * 16 + [300] * (seed % 2)) for seed in range(count)]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hardware])]
)
def test_eight_threads_share_one_builder_for_thousands_of_batches(device, request):
    if device == "cuda":
        request.getfixturevalue("gpu")  # which skips without one
    build = GraphBuilder(Nearest(6), LineGraph(), device=device, threads=3)
    work = [(batch, build(batch)) for batch in batches(8)]
    broken = work[0][0] + single([[torch.nan, 0, 0]])

    def run(offset):
        for step in range(offset, offset + 250):
            batch, expected = work[step % len(work)]
            assert_identical(build(batch), expected)
            if step % 50 == 0:
                with pytest.raises(StructureError):
                    build(broken)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))


def exit_zero_if_same(build, batch, expected):
    # NumPy compares, as torch's own threads do not survive a fork.
    found = tensors_of(build(batch))
    assert all((found[name].numpy() == values.numpy()).all() for name, values in tensors_of(expected).items())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_forks_taken_while_the_builder_runs():
    build = GraphBuilder(Nearest(6), LineGraph(), device="cpu", threads=3)
    batch = batches(2)[1]
    expected, stop = build(batch), threading.Event()

    def keep_building():
        while not stop.is_set():
            assert_identical(build(batch), expected)

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(keep_building) for _ in range(2)]
        try:
            for _ in range(20):
                child = multiprocessing.get_context("fork").Process(
                    target=exit_zero_if_same, args=(build, batch, expected)
                )
                child.start()
                child.join(120)
                child.kill()
                assert child.exitcode == 0
        finally:
            stop.set()
    for future in running:
        future.result()


def test_threads_name_the_first_of_several_broken_structures():
    first, later = (single([[torch.nan, 0, 0]] * 20, ids=[name]) for name in ("first", "later"))
    # The second thread starts among the later ones, while the first is still far from any.
    batch = concatenate([mixed_batch(0, sizes=[20] * 200), first, *[later] * 210])
    build = GraphBuilder(Nearest(6), device="cpu", threads=2)
    for _ in range(50):
        with pytest.raises(StructureError, match="first"):
            build(batch)


@pytest.mark.parametrize("threads", [1, 2])
def test_signal_handlers_run_during_a_search_and_can_end_it(threads):
    """A handler runs once after a native call, so four calls at one instruction come from within it."""
    # Atoms this far apart pass the screen in float32, which makes a long search with a small graph.
    rng, calls = np.random.default_rng(0), []
    slow = single(rng.random((40_000, 3)) * 100 + np.eye(40_000, 3) * 1e11)
    build = GraphBuilder(Radius(1.0), device="cpu", threads=threads)
    # With two threads, the first is soon left to wait for the second.
    batch = concatenate([single(10 * np.arange(3 * 150_000)), slow])

    def handle(number, frame):
        calls.append((frame.f_code.co_name, frame.f_lasti))
        if calls.count(("run", frame.f_lasti)) == 4:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            build(batch)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert len(build(single([[0, 0, 0], [0, 0, 1]])).distances) == 2
