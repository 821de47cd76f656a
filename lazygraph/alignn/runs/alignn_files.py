"""The results that ALIGNN's trainer writes, in its layouts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from lazygraph.alignn.runs.folder import write_json, writing
from lazygraph.alignn.runs.losses import Pairs, terms_of
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.runs.tables import Columns, write_rows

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


def write_results(run: Run, found: Mapping[str, Pairs]) -> None:
    """`found` has what the best weights give on each set that is not empty."""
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
    model = run.config.model
    lists_training = model.output_features == 1 and not model.classification and not model.fits_forces
    for name in found.keys() & ({"train", "test"} if lists_training else {"test"}):
        targets, out = found[name]["out"]
        ids = run.structures.ids.take(run.sets[name])
        if model.classification or lists_training:
            prediction = out.argmax(1) if model.classification else out[:, 0]
            columns: Columns = {"target": targets.reshape(-1), "prediction": prediction}
            with writing(run.folder / f"prediction_results_{name}_set.csv") as file:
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
