"""Gives the stand-in a kernel for each operator that has one for CUDA, so that no more are split up."""

import json

from filelock import FileLock

from tests.emulation.stand_in.library import FOLDER, TORCH, library

# device.cpp has a kernel of its own for each of these.
SPECIAL = {"empty.memory_format", "empty_strided", "record_stream", "resize_"}
METADATA = {
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}


def install():
    library.add_allocator()
    for name, entry in read_cuda_operators().items():
        family = name.partition(".")[0]
        if name in SPECIAL:
            kind = family
        elif family in METADATA:
            kind = "metadata"
        else:
            # Torch skips its check for operators on a TensorIterator, which takes the host's scalars.
            kind = "host_scalars" if entry == "NoCheck" else "same_device"
        library.add_operator(name.encode(), kind.encode())


def read_cuda_operators():
    """Return the check of devices for each of them, from the table that torch was generated from."""
    kept = FOLDER / "operators.json"
    with FileLock(FOLDER / "lock"):
        if not kept.exists():
            import yaml

            table = TORCH.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
            entries = filter(has_cuda_kernel, yaml.safe_load(table.read_text()))
            checks = {entry["func"].partition("(")[0]: entry.get("device_check") for entry in entries}
            # Its generic kernel hands over to CUDA's by another way than the dispatcher.
            kept.write_text(json.dumps(checks | {"copy_": None}))
        return json.loads(kept.read_text())


def has_cuda_kernel(entry):
    back_ends = {name.strip() for names in entry.get("dispatch", {}) for name in names.split(",")}
    if entry.get("structured") and not back_ends:
        return True
    return "CUDA" in back_ends or "structured_delegate" in entry or "ufunc_inner_loop" in entry
