"""The text of a trial's log."""

from tune_sr.store.records import EpochRow


class TrialLog:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def begin_epoch(self) -> None:
        self._lines.append(f"\n{'epoch':>6} {'step':>7} {'samples':>9} {'loss':>12} {'lr':>10}")

    def step(self, epoch: int, step: int, samples: int, loss: float, lr: float) -> None:
        self._lines.append(f"{epoch:>6} {step:>7} {samples:>9} {loss:>12.6g} {lr:>10.3g}")

    def end_epoch(self, row: EpochRow, device: str) -> None:
        values = row.flat()
        widths = {name: max(len(name), 10) for name in values}
        self._lines.append("\n" + " ".join(f"{name:>{width}}" for name, width in widths.items()))
        self._lines.append(" ".join(f"{values[name]:>{width}.6g}" for name, width in widths.items()))
        self._lines.append(device)

    def take(self) -> str:
        """Return the text written since the last call."""
        lines, self._lines = self._lines, []
        return "".join(f"{line}\n" for line in lines)
