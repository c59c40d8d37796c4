"""Which tensors a timeline offers, and which of them it opens on."""

from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches

from ddpviz.trace import Finding
from ddpviz.trace import events as ev
from ddpviz.views.timeline.steps import changes_of


class Tensors:
    """Every tensor in a run's events, sorted so that those at fault come first."""

    def __init__(self, events: list[ev.Event], findings: list[Finding]) -> None:
        self.models = {event.module for event in events if isinstance(event, ev.Wrap | ev.Forward)}
        self._order: dict[ev.TensorId, int] = {}
        saved: dict[ev.TensorId, int] = {}
        written: set[ev.TensorId] = set()
        for event in events:
            for tensor in _tensors_of(event):
                self._order.setdefault(tensor, len(self._order))
            if isinstance(event, ev.Save):
                saved.setdefault(event.tensor, len(saved))
            written.update(change.tensor for change in changes_of(event) if change.spoils)
        depths = {_layer(tensor): position for tensor, position in saved.items()}
        blamed = findings[0].module if findings else None

        def interest(tensor: ev.TensorId) -> tuple[bool | int, ...]:
            role = ["input", "activation", "parameter", "buffer"].index(tensor.role)
            # Backward meets the last layer first: its buffers are those that an error would name.
            depth = depths.get(_layer(tensor), 0) if tensor.role == "buffer" else 0
            in_blamed = blamed is not None and tensor.module == blamed
            return in_blamed, tensor in written, tensor.is_lasting, tensor in saved, role, depth

        self.at_fault: dict[ev.TensorId, Finding] = {}
        for finding in findings:
            named = (t for t in self._order if (t.name, t.module) == (finding.tensor, finding.module))
            culprit = (finding.focus.tensor if finding.focus else None) or next(named, None)
            if culprit and culprit in self._order:
                self.at_fault.setdefault(culprit, finding)
        ranked = [*self.at_fault, *sorted(self._order, key=interest, reverse=True)]
        # Each forward makes its activations anew: one of each name is enough.
        self._by_label: dict[str, ev.TensorId] = {}
        for tensor in ranked:
            self._by_label.setdefault(self.label(tensor), tensor)

    def __iter__(self) -> Iterator[ev.TensorId]:
        return iter(self._by_label.values())

    def label(self, tensor: ev.TensorId) -> str:
        return f"{tensor.module}: {tensor.name}" if tensor.module and len(self.models) > 1 else tensor.name

    def find(self, name: str) -> ev.TensorId:
        for label, tensor in self._by_label.items():
            names = label, tensor.name, f"{tensor.module}.{tensor.name}", f"{tensor.module}: {tensor.name}"
            if name in names:
                return tensor
        if not self._by_label:
            raise ValueError(f"There is no tensor {name!r}: this run recorded none.")
        near = get_close_matches(str(name), self._by_label, 5, 0.4) or list(self._by_label)[:5]
        raise ValueError(f"This run recorded no tensor named {name!r}. Try {', '.join(map(repr, near))}.")

    def offered(self, name: str | None, limit: int) -> list[ev.TensorId]:
        """Chooses the tensor to open on, then those at fault, those in its layer, and some of each role."""
        ranked = list(self)
        if name is None and not ranked:
            return []
        first = ranked[0] if name is None else self.find(name)
        turns: Counter[tuple[str, str | None]] = Counter()

        def turn(tensor: ev.TensorId) -> int:
            if tensor in self.at_fault:
                return -2
            if tensor.is_lasting and _layer(tensor) == _layer(first):
                return -1
            turns[tensor.role, tensor.module] += 1 if tensor.is_lasting else 3
            return turns[tensor.role, tensor.module]

        others = sorted((tensor for tensor in ranked if tensor != first), key=turn)[: limit - 1]
        return [first, *sorted(others, key=self._order.__getitem__)]


def _tensors_of(event: ev.Event) -> list[ev.TensorId]:
    if isinstance(event, ev.Save):
        return [event.tensor]
    if isinstance(event, ev.Conflict):
        return [event.save.tensor]
    return [change.tensor for change in changes_of(event)]


def _layer(tensor: ev.TensorId) -> tuple[str | None, str]:
    return tensor.module, tensor.name.rpartition(".")[0]
