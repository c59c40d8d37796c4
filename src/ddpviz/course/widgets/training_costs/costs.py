"""`ddpviz.training_costs`: five ways to live with BatchNorm under DDP, each trained on real data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddpviz.api.options import is_count
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.progress import progress_in_cell
from ddpviz.course.widgets.training_costs import digits
from ddpviz.course.widgets.training_costs.digits import METHODS, SHARDS, Check

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_STEPS = 2000
_TITLES = dict(
    zip(
        METHODS,
        ("Broadcast on", "Broadcast off", "Concatenate", "SyncBatchNorm", "GroupNorm"),
        strict=True,
    )
)
_ROWS = {"even": "Even shards\nall digits on both", "skewed": "Skewed shards\n0–4 and 5–9"}


def training_costs(steps: int = 90, seed: int = 0) -> "Costs":
    """Train a small net on scikit-learn's digits, on two CPU ranks: five methods, even and skewed shards.

    It shows what each fix does to accuracy.
    """
    if not is_count(steps) or steps > MAX_STEPS:
        raise ValueError(f"steps must be a whole number from 1 to {MAX_STEPS}, not {steps!r}.")
    if not isinstance(seed, int) or not 0 <= seed < 2**31:
        raise ValueError(f"seed must be a whole number from 0 to {2**31 - 1}, not {seed!r}.")
    total = len(SHARDS) * len(METHODS)
    with progress_in_cell() as progress:

        def show(done: int) -> None:
            progress(done, total, f"Trained {done} of {total} models")

        show(0)
        arguments = *digits.load(seed), steps, seed
        run = run_unchecked(digits.train_all, *arguments, device="cpu", record=False, on_post=show).checked()
    ranks: list[Any] = run.results
    checks = {key: [rank[key] for rank in ranks] for key in ranks[0]}
    setup = f"2 ranks on CPU, torch {run.trace.torch_version}, scikit-learn's digits, seed {seed}."
    return Costs(checks, f"{setup} SyncBatchNorm runs on CPU kernels that ddpviz supplies.")


@dataclass(frozen=True, repr=False)
class Costs:
    checks: dict[tuple[str, str], list[list[Check]]]  # by shards and method, then rank, then time
    setup: str

    def accuracy(self, shards: str, method: str) -> list[float]:
        """Each rank's, at the end."""
        if (shards, method) not in self.checks:
            raise ValueError(f"Choose shards from {SHARDS} and a method from {METHODS}.")
        return [rank[-1].accuracy for rank in self.checks[shards, method]]

    def plot_accuracy(self) -> "Figure":
        from ddpviz.course.widgets.training_costs.curves import plot_curves

        curves = {
            (_ROWS[shards], _TITLES[method]): [
                [(at.step, 100 * at.accuracy) for at in rank] for rank in ranks
            ]
            for (shards, method), ranks in self.checks.items()
        }
        # The first steps would flatten the differences at the end.
        lowest = max(0, 10 * int(10 * min(min(self.accuracy(*key)) for key in self.checks)) - 10)
        note = f"The axis starts at {lowest}%. {self.setup}"
        return plot_curves(
            curves, "Each rank's accuracy on held-out digits", note, "{:.0f}%", limits=(lowest, 100)
        )

    def plot_statistics(self) -> "Figure":
        """The running mean of the channel in which the ranks diverge furthest with the broadcast off."""
        from ddpviz.course.widgets.training_costs.curves import plot_curves

        first, second = (rank[-1].running_mean for rank in self.checks["skewed", "sync-off"])
        channel = max(range(len(first)), key=lambda at: abs(first[at] - second[at]))
        curves = {
            (_ROWS[shards], _TITLES[method]): [
                [(at.step, at.running_mean[channel]) for at in rank if at.running_mean] for rank in ranks
            ]
            for (shards, method), ranks in self.checks.items()
        }
        note = f"Channel {channel} of {len(first)}, where the ranks diverge furthest with broadcast off. {self.setup}"
        title = "Each rank's running mean, as evaluation finds it"
        return plot_curves(curves, title, note, "{:.2f}", empty="no running\nstatistics")

    def __repr__(self) -> str:
        lines = [f"{'Accuracy of ranks 0 and 1':<32}{'even':<14}skewed"]
        for method in METHODS:
            pairs = (" ".join(f"{each:.1%}" for each in self.accuracy(shards, method)) for shards in SHARDS)
            lines.append(f"{' '.join(_TITLES[method].split()):<32}{'   '.join(pairs)}")
        return "\n".join([*lines, self.setup])
