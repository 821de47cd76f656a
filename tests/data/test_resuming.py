import io
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DistributedSampler

from lazygraph import BudgetSampler, Loader, Structures
from tests.data.helpers import ids_of, labelled

STRUCTURES = labelled(41)
ORDERS = {
    "in order": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "budget": lambda: {"batch_sampler": BudgetSampler(STRUCTURES, None, max_atoms=70)},
    "distributed": lambda: {"batch_size": 2, "sampler": DistributedSampler(STRUCTURES, 2, 1)},
}


def make(order, **options):
    return Loader(STRUCTURES, Structures.from_objects, **ORDERS[order](), **options)


def on_rank(rank, **options):
    sampler = BudgetSampler(STRUCTURES, None, max_atoms=60, rank=rank, **{"world_size": 2} | options)
    return Loader(STRUCTURES, Structures.from_objects, batch_sampler=sampler)


def saved_state(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_resumes_after_the_batches_delivered_and_can_do_so_again(order, num_workers):
    options = {"num_workers": num_workers, "persistent_workers": num_workers > 0}
    loader = make(order, **options)
    if order == "distributed":
        loader.sampler.set_epoch(3)
    list(loader)
    batches = iter(loader)
    list(islice(batches, 3))
    state = saved_state(loader)
    rest = ids_of(batches)
    assert state["batches"] == 3
    assert len(rest) == len(loader) - 3

    seen = []
    for count in (2, None):
        resumed = make(order, **options)
        resumed.load_state_dict(state)
        random_state = torch.get_rng_state()
        seen += ids_of(islice(resumed, count))
        assert torch.equal(torch.get_rng_state(), random_state)
        state = saved_state(resumed)
    assert seen == rest

    epochs = []
    for each in (loader, resumed):
        torch.manual_seed(5)
        epochs.append(ids_of(each))
    assert len(epochs[1]) == len(loader)
    assert epochs[0] == epochs[1]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("passes", [0, 2])
def test_a_state_between_passes_starts_the_next(order, passes):
    loader, resumed = make(order), make(order)
    for _ in range(passes):
        list(loader)
    resumed.load_state_dict(saved_state(loader))
    torch.manual_seed(5)
    expected = ids_of(loader)
    torch.manual_seed(5)
    assert ids_of(resumed) == expected


def test_after_the_last_batch_the_epoch_says_what_is_left():
    loader = make("budget")
    loader.batch_sampler.set_epoch(4)
    list(islice(loader, len(loader)))
    for epoch, left in [(4, 0), (5, len(loader))]:
        resumed = make("budget")
        resumed.load_state_dict(saved_state(loader))
        batches = iter(resumed)
        resumed.batch_sampler.set_epoch(epoch)
        assert len(list(batches)) == left


def test_after_the_last_batch_a_sampler_without_epochs_starts_anew():
    loader, resumed = make("shuffled"), make("shuffled")
    list(islice(loader, len(loader)))
    resumed.load_state_dict(saved_state(loader))
    assert len(list(resumed)) == len(loader)


def test_one_ranks_state_serves_another():
    first, resumed = on_rank(0), on_rank(1)
    list(islice(first, 2))
    resumed.load_state_dict(saved_state(first))
    assert ids_of(resumed) == ids_of(on_rank(1))[2:]


def test_an_order_that_cannot_be_repeated_is_an_error():
    rng = random.Random(0)
    unseen_source = [Loader(STRUCTURES, len, sampler=rng.sample(range(41), 41)) for _ in range(2)]
    for loader, other in [
        unseen_source,
        (on_rank(0), on_rank(0, seed=1)),
        (on_rank(0), on_rank(0, world_size=3)),
    ]:
        list(islice(loader, 2))
        other.load_state_dict(saved_state(loader))
        with pytest.raises(ValueError, match="saved after 2 batches"):
            list(other)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is newer")
def test_batches_out_of_order_have_no_state():
    with pytest.raises(ValueError, match="in_order=False"):
        make("in order", in_order=False).state_dict()
