"""The file that `compare --save` writes and `--against` reads. book/reference/compare.md describes it."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpviz.comparison.blame import CannotCompare
from ddpviz.comparison.reference import Baseline
from ddpviz.comparison.sketches import GRADIENT_WIDTH, Sketches
from ddpviz.comparison.trial import Store, Trial, Update
from ddpviz.comparison.verdict import NOISE_MULTIPLE, Reference
from ddpviz.trace import files
from ddpviz.trace.files import StrPath

_FORMAT_KEY, _FORMAT = "ddpviz_gradients", 2


def check_can_save(path: StrPath) -> None:
    """Before the runs, which may be long."""
    try:
        files.check_can_write(path, files.GRADIENTS)
    except OSError as error:
        raise CannotCompare(str(error)) from None


def save(baseline: Baseline, path: StrPath) -> None:
    """Raises an OSError that names the file. The gradients go from disk to disk."""
    without = baseline.without_broadcast()
    reference = _as_plain_data(baseline.reference)
    saved = {_FORMAT_KEY: _FORMAT, **vars(baseline), "reference": reference}
    saved["without_broadcast"] = (
        reference if without is baseline.reference else without and _as_plain_data(without)
    )

    def write(file: Any) -> None:
        try:
            torch.save(saved, file)
        except RuntimeError as error:  # torch's writer fails again as it closes, which hides a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    files.write(path, write, files.GRADIENTS)


def _as_plain_data(reference: Reference) -> dict[str, Any]:
    ranks, store = reference.trial
    assert store
    of_rank_0 = {key: store.read(0, key) for key in ranks[0]}

    def gradient(rank: int, key: Any, update: Update) -> Any:
        is_shared = key in of_rank_0 and torch.equal(update.gradients.rows, ranks[0][key].gradients.rows)
        return of_rank_0[key] if is_shared else store.read(rank, key)

    return {
        "ranks": [
            {key: (asdict(update), gradient(rank, key, update)) for key, update in updates.items()}
            for rank, updates in enumerate(ranks)
        ],
        "noise": reference.noise,
        "apart": list(reference.apart),
    }


def read_saved(path: StrPath) -> dict[str, Any]:
    file = Path(path).expanduser()
    if not file.is_file():
        raise CannotCompare(
            f"There is no file {file}. Make it before the edit, with: ddpviz compare --save FILE"
        )
    try:
        saved = torch.load(str(file), "cpu", weights_only=True, mmap=True)
    except PermissionError as error:
        raise CannotCompare(f"Cannot read {file}: {error.strerror}.") from None
    except Exception:  # torch's loader raises many kinds at a file that is not its own
        saved = None
    if not isinstance(saved, dict) or _FORMAT_KEY not in saved:
        raise CannotCompare(f"{file} is not a file that `ddpviz compare --save` wrote, or it is damaged.")
    if saved[_FORMAT_KEY] > _FORMAT:
        raise CannotCompare(f"{file} was written by a newer release of ddpviz. Upgrade this one.")
    return saved


def unpack(saved: dict[str, Any], folder: str) -> Baseline:
    """The gradients are put in `folder`, where the ranks read them one step at a time."""
    saved = dict(saved) if saved[_FORMAT_KEY] == _FORMAT else _from_format_1(saved)
    del saved[_FORMAT_KEY]

    def unpacked(data: dict[str, Any], name: str) -> Reference:
        trial = Trial([{} for _ in data["ranks"]], store := Store(os.path.join(folder, name), steps=0))
        for rank, updates in enumerate(data["ranks"]):
            for key, (update, gradient) in updates.items():
                store.write(rank, key, gradient)
                parts: dict[str, Any] = {
                    name: Sketches(**part) if isinstance(part, dict) else part
                    for name, part in update.items()
                }
                trial.ranks[rank][key] = Update(**parts)
        return Reference(trial, data["noise"], frozenset(data["apart"]))

    data, other = saved.pop("reference"), saved.pop("without_broadcast")
    reference = unpacked(data, "saved")
    without = reference if other is data else other and unpacked(other, "saved-without-broadcast")
    return Baseline(reference, lambda: without, **saved)


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """It holds the mean gradient of each step and one tolerance, and nothing about updates or buffers."""
    tolerance = old["tolerance"]
    epsilon = 1e-16 if tolerance < 1e-8 else 1e-7 if tolerance < 1e-3 else tolerance / 4

    def converted(steps: dict[Any, dict[str, Any]]) -> dict[str, Any]:
        updates = {
            key: (
                {"gradients": asdict(Sketches.of(named, GRADIENT_WIDTH)), "epsilon": epsilon},
                [value if isinstance(value, Tensor) else None for value in named.values()],
            )
            for key, named in steps.items()
        }
        noise = tolerance / NOISE_MULTIPLE / 100
        return {
            "ranks": [updates] * old["world_size"],
            "noise": {("gradients", key[0], name): noise for key, named in steps.items() for name in named},
            "apart": [],
        }

    kept = (_FORMAT_KEY, "weighs_ranks", "buffers", "world_size", "max_steps", "buffer_sync", "torch_version")
    reference, other = converted(old["gradients"]), old["without_broadcast"]
    without = reference if other is old["gradients"] else other and converted(other)
    return {name: old[name] for name in kept} | {"reference": reference, "without_broadcast": without}
