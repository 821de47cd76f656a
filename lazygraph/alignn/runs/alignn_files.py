"""The results that ALIGNN's trainer writes, in its layouts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from lazygraph.alignn.runs.folder import write_json
from lazygraph.alignn.runs.losses import Pairs, terms_of
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.runs.tables import write_rows
from lazygraph.common.files import replacing

# ALIGNN's name for each of the network's outputs.
_KEYS = {
    "out": "out",
    "atomwise": "atomwise_pred",
    "forces": "grad",
    "stress": "stress",
    "additional": "additional",
}


def write_batches(run: Run, name: str, results: Iterable[tuple[list[int], Pairs]]) -> None:
    """Write what each batch of the set `name` gave. `id` is that of its first structure."""
    records = []
    for rows, pairs in results:
        ids = [run.structures.ids[row] for row in rows]
        record: dict[str, Any] = {"id": ids[0], "ids": ids}
        for output, key in _KEYS.items():
            record |= {f"target_{key}": [], f"pred_{key}": []}
            if output in pairs:
                label, prediction = pairs[output]
                prediction = _as_the_model_gives(run, prediction) if output == "out" else prediction
                record |= {f"target_{key}": label.tolist(), f"pred_{key}": prediction.tolist()}
        records.append(record)
    write_json(run.folder / f"{name.title()}_results.json", records)


def sets_to_predict(run: Run) -> tuple[str, ...]:
    config = run.config
    is_one_number = config.model.output_features == 1 and not config.model.classification
    lists_training = config.write_predictions and is_one_number and not config.model.fits_forces
    return ("test", "train") if lists_training else ("test",)


def write_last_results(run: Run, found: Mapping[str, Pairs]) -> None:
    """`found` has what the last epoch's weights give on each of `sets_to_predict` that is not empty."""
    rows, pairs = run.sets["test"], found.get("test", {})
    sizes = run.structures.num_atoms[rows].tolist()
    each = {
        term.output: zip(
            *(part.split(sizes if term.is_of_atoms else 1) for part in pairs[term.output]), strict=True
        )
        for term in terms_of(run.config)
        if pairs
    }
    write_batches(
        run, "test", (([row], {name: next(parts) for name, parts in each.items()}) for row in rows.tolist())
    )
    if not run.config.write_predictions:
        return
    for name, (targets, out) in ((name, pairs["out"]) for name, pairs in found.items()):
        ids = run.structures.ids.take(run.sets[name])
        if run.config.model.classification or "train" in found:
            prediction = out.argmax(1) if run.config.model.classification else out[:, 0]
            columns = {"target": targets.reshape(-1), "prediction": prediction}
            with replacing(run.folder / f"prediction_results_{name}_set.csv") as file:
                write_rows(file, {"id": ids, **columns} if name == "test" else columns)
        elif out.shape[1] > 1:
            records = [
                {
                    "id": id,
                    "target": target.flatten().tolist(),
                    "predictions": _as_the_model_gives(run, row).tolist(),
                }
                for id, target, row in zip(ids, targets, out.split(1), strict=True)
            ]
            write_json(run.folder / "multi_out_predictions.json", records)


def _as_the_model_gives(run: Run, out: Tensor) -> Tensor:
    is_squeezed = not run.config.model.is_pure and not run.config.model.classification
    return out.squeeze() if is_squeezed else out.squeeze(1)
