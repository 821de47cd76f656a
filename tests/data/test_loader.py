import gc
import multiprocessing
import os
import pickle
import signal
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler, get_worker_info

from lazygraph import BudgetSampler, Loader, StructureError
from lazygraph.data.prefetch import tensors_in
from tests.data.helpers import assert_same, builder, ids_of, labelled

STRUCTURES = labelled(23)


def as_gathered(structures):
    return structures


class Items:
    """A dataset that calls `on_item` with each index."""

    def __init__(self, on_item):
        self.on_item = on_item

    def __len__(self):
        return len(STRUCTURES)

    def __getitem__(self, index):
        self.on_item(index)
        return STRUCTURES[index]


@pytest.fixture
def left_behind():
    before = set(multiprocessing.active_children())
    return lambda: [
        *(thread for thread in threading.enumerate() if thread.name.startswith("lazygraph")),
        *(set(multiprocessing.active_children()) - before),
    ]


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
        lambda: {"batch_size": 4, "shuffle": True, "num_workers": 2},
        lambda: {"batch_size": 4, "shuffle": True, "num_workers": 2, "persistent_workers": True},
        lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(3)},
        lambda: {
            "batch_size": 5,
            "sampler": WeightedRandomSampler(torch.arange(23.0), 12),
            "pin_memory": True,
        },
        lambda: {"batch_sampler": [[3, 1], [22], [0, 0, 5]]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_gives_a_data_loaders_graphs_in_every_epoch_for_the_same_seed(options):
    def run(loader):
        torch.manual_seed(0)
        return len(loader), [(graph, torch.rand(())) for _ in range(3) for graph in loader]

    loader = Loader(STRUCTURES, builder(), **options())
    assert isinstance(loader, DataLoader)
    assert loader.dataset is STRUCTURES
    length, steps = run(loader)
    expected_length, expected_steps = run(DataLoader(STRUCTURES, collate_fn=builder(), **options()))
    assert length == expected_length
    for (graph, draw), (expected, expected_draw) in zip(steps, expected_steps, strict=True):
        assert_same(graph, expected)
        assert draw == expected_draw


@pytest.mark.parametrize("num_workers", [0, 2])
def test_builds_exactly_one_batch_ahead_on_a_thread_of_this_process(num_workers):
    builds, started = [], threading.Semaphore(0)

    def build(structures):
        builds.append((os.getpid(), threading.get_ident()))
        started.release()
        return structures

    batches = iter(Loader(STRUCTURES, build, num_workers=num_workers))
    next(batches)
    assert started.acquire(timeout=60)
    assert started.acquire(timeout=60)
    batches.close()
    assert len(builds) == 2
    assert all(process == os.getpid() and thread != threading.get_ident() for process, thread in builds)


def test_worker_init_fn_reaches_the_dataset():
    def replace_callback(worker):
        dataset = get_worker_info().dataset
        assert dataset.on_item is None
        dataset.on_item = int

    loader = Loader(Items(None), as_gathered, batch_size=23, num_workers=1, worker_init_fn=replace_callback)
    assert ids_of(loader) == [STRUCTURES.ids]


def test_a_collection_in_a_worker_leaves_inherited_objects_alone():
    inherited = []

    def look(index):
        assert not any(each is inherited for each in gc.get_objects())

    assert len(list(Loader(Items(look), as_gathered, batch_size=23, num_workers=1))) == 1


def test_a_used_loader_pickles():
    loader = Loader(STRUCTURES, builder(), batch_size=4)
    assert ids_of(loader) == ids_of(pickle.loads(pickle.dumps(loader)))


def test_a_loop_without_set_epoch_still_shuffles_anew():
    def make():
        return Loader(STRUCTURES, as_gathered, batch_sampler=BudgetSampler(STRUCTURES, None, max_atoms=90))

    counting, told = make(), make()
    for epoch in range(3):
        told.batch_sampler.set_epoch(epoch)
        assert ids_of(counting) == ids_of(told) == ids_of(told)


def test_a_look_at_one_batch_keeps_a_rank_in_its_epoch():
    sampler = BudgetSampler(STRUCTURES, None, max_atoms=60, rank=0, world_size=2)
    loader = Loader(STRUCTURES, as_gathered, batch_sampler=sampler)
    assert next(iter(loader)).ids == next(iter(loader)).ids
    assert sampler.epoch == 0


def test_a_build_may_edit_its_batch_under_inference_mode():
    with torch.inference_mode():
        loader = Loader(STRUCTURES, lambda batch: batch.positions.zero_(), batch_size=23)
        assert not next(iter(loader)).any()
    assert STRUCTURES.positions.any()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_error_comes_at_its_own_batch_with_the_id(num_workers, left_behind):
    positions = STRUCTURES.positions.clone()
    positions[STRUCTURES.ptr[9]] = torch.nan
    batches = iter(
        Loader(STRUCTURES.replace(positions=positions), builder(), batch_size=4, num_workers=num_workers)
    )
    assert ids_of([next(batches), next(batches)]) == [STRUCTURES.ids[:4], STRUCTURES.ids[4:8]]
    with pytest.raises(StructureError, match="'s0-9'"):
        next(batches)
    assert not left_behind()


@pytest.mark.parametrize("error", [RuntimeError("bad feature"), KeyError("gap"), OSError(2, "no table")])
def test_any_other_error_of_a_build_keeps_its_type_and_names_the_batch(error):
    def build(structures):
        raise error

    with pytest.raises(type(error), match="structures s0-0, s0-1"):
        list(Loader(STRUCTURES, build, batch_size=2))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_error_of_the_dataset_loses_no_earlier_batch(num_workers, left_behind):
    batches = iter(Loader(Items(lambda index: 1 / (index - 2)), as_gathered, num_workers=num_workers))
    assert ids_of([next(batches), next(batches)]) == [["s0-0"], ["s0-1"]]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert not left_behind()


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_breaking_out_leaves_nothing_behind_without_the_garbage_collector(persistent_workers, left_behind):
    gc.disable()
    try:
        loader = Loader(STRUCTURES, builder(), num_workers=2, persistent_workers=persistent_workers)
        for _ in loader:
            assert len(left_behind()) == 3
            break
        assert len(left_behind()) == (2 if persistent_workers else 0)
        assert ids_of(loader) == ids_of(STRUCTURES)
        del loader
        assert not left_behind()
    finally:
        gc.enable()


@pytest.mark.parametrize("place", ["loop", "build", "worker"])
def test_ctrl_c_leaves_nothing_behind_while_its_traceback_is_kept(place, left_behind):
    process, has_delivered = os.getpid(), multiprocessing.Event()

    def interrupt(here, index):
        if here == place and index == 5:
            assert has_delivered.wait(60)
            os.kill(process, signal.SIGINT)

    def build(structures):
        interrupt("build", int(structures.properties["target"]))
        return structures

    def train():
        for index, _ in enumerate(
            Loader(Items(lambda index: interrupt("worker", index)), build, num_workers=1)
        ):
            has_delivered.set()
            interrupt("loop", index)

    # A shell starts background jobs with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            train()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert kept.tb
    assert not left_behind()


def test_no_more_than_three_batches_are_alive():
    alive, most = weakref.WeakSet(), []

    def build(structures):
        graph = builder()(structures)
        alive.add(graph)
        most.append(len(alive))
        return graph

    loader = Loader(STRUCTURES, build)
    for _ in range(3):
        assert sum(1 for _ in loader) == 23
    assert max(most) <= 3
    assert not alive


def test_tensors_are_found_in_containers_and_objects():
    class Slotted:
        __slots__ = ("unset", "value")

    graph, slotted, loop = builder()(STRUCTURES), Slotted(), [torch.ones(1, device="meta")]
    slotted.value = torch.ones(1)
    loop.append(loop)
    found = {id(tensor) for tensor in tensors_in((graph, {"a": [slotted]}, loop, torch))}
    assert {id(graph.cosines), id(graph.properties["target"]), id(slotted.value), id(loop[0])} <= found


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
@pytest.mark.parametrize("form", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_a_sparse_tensor_is_found_as_its_dense_parts(form):
    sparse = getattr(torch.eye(3), form)()
    parts = list(tensors_in({"adjacency": sparse}))
    assert {part.layout for part in parts} == {torch.strided}
    assert len(parts) == (2 if form == "to_sparse" else 3)
    assert len(list(tensors_in([sparse.clone() for _ in range(10)]))) == 10 * len(parts)
    assert sparse.values().data_ptr() in {part.data_ptr() for part in parts}


def test_a_loader_for_the_cpu_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it asked the driver"))
    assert next(iter(Loader(STRUCTURES, builder("cpu")))).device.type == "cpu"


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_loader_in_a_forked_process_leaves_the_gpu_alone(monkeypatch, pin_memory):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    graph = next(iter(Loader(STRUCTURES, builder(None), batch_size=2, pin_memory=pin_memory)))
    assert graph.device.type == "cpu"


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("cifs/", builder()), {}, "lazygraph.load"),
        ((iter(STRUCTURES), builder()), {}, "map-style"),
        ((STRUCTURES, 64), {}, "build is 64"),
        ((STRUCTURES, builder()), {"collate_fn": list}, "collate_fn as `build`"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        Loader(*arguments, **options)
