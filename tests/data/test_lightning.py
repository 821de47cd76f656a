import pytest
import torch

from lazygraph import BudgetSampler, Loader
from tests.data.helpers import builder, labelled

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")

STRUCTURES = labelled(20, most_atoms=6)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, graph):
        self.seen.append((self.current_epoch, list(graph.ids)))
        return self.scale * graph.distances.sum()

    def predict_step(self, graph):
        return graph.properties["target"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def fit(folder, budget, saving, checkpoint=None):
    sampler = BudgetSampler(STRUCTURES, None, max_structures=4)
    order = {"batch_sampler": sampler} if budget else {"batch_size": 4, "shuffle": True}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    model, trainer = Recorder(), lightning.Trainer(max_epochs=3, callbacks=saver, **QUIET)
    trainer.fit(model, Loader(STRUCTURES, builder(), num_workers=1, **order), ckpt_path=checkpoint)
    return model.seen


@pytest.mark.parametrize("budget", [True, False])
@pytest.mark.parametrize(
    ("saving", "steps"), [({"every_n_train_steps": 1}, (7, 10)), ({}, (5,))], ids=["step", "epoch"]
)
def test_resumes_from_a_checkpoint(budget, saving, steps, tmp_path):
    whole = fit(tmp_path, budget, saving)
    assert len({str(ids) for _, ids in whole}) > 10
    for step in steps:
        rest = fit(tmp_path / f"from{step}", budget, saving, tmp_path / f"step={step}.ckpt")
        assert [epoch for epoch, _ in rest] == [epoch for epoch, _ in whole[step:]]
        # With shuffle=True later epochs follow the global generator, which Lightning does not save.
        repeated = len(rest) if budget else -step % 5
        assert rest[:repeated] == whole[step:][:repeated]


@pytest.mark.parametrize("budget", [True, False])
def test_predicts_in_order_with_its_copy_of_the_loader(budget):
    sampler = BudgetSampler(STRUCTURES, None, max_atoms=12, shuffle=False)
    loader = Loader(STRUCTURES, builder(), **{"batch_sampler": sampler} if budget else {"batch_size": 3})
    predictions = lightning.Trainer(enable_checkpointing=False, **QUIET).predict(Recorder(), loader)
    assert torch.cat(predictions).tolist() == list(range(20))
