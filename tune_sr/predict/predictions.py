"""Predict on new files, chunk by chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tune_sr.compression.weights import LAYERS
from tune_sr.data.decoding.chunks import CHUNK_CELLS
from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.decoding.hit_lists import Dropped, HitLists
from tune_sr.errors import InputError
from tune_sr.export.branches import BranchModel
from tune_sr.models.noise import Noise
from tune_sr.predict import challenge_files
from tune_sr.predict.copied_branches import CopiedBranches
from tune_sr.predict.new_inputs import InputChunk, input_chunks
from tune_sr.predict.table_writers import WRITERS, Columns
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Winner
from tune_sr.support.archives import unpacked
from tune_sr.training.checkpoint import load_winner

DEFAULT_TREE = "EventTree"
_BATCH_EVENTS = 1024


@dataclass
class Tally:
    is_drawn: bool = False  # whether the model samples its outputs
    events: int = 0
    undefined: int = 0  # events with NaN among their inputs, whose predictions are NaN
    dropped: Dropped = field(default_factory=Dropped)


def predict(
    stored: StoredRun,
    winner: Winner,
    files: list[str],
    output: Path,
    keep: Sequence[str] = (),
    seed: int = 0,
    tree: str | None = None,
) -> Tally:
    """Write a row for every entry, whatever the run's cut. The output's ending chooses its format."""

    def chunks() -> Iterator[InputChunk]:
        for path in files:
            yield from input_chunks(stored, path, tree)

    pictures, network = winner.experiment.pictures(), load_winner(stored.models, winner).deployed()
    example = unpacked(pictures)["inputs"] if pictures else None
    model = BranchModel(network, stored.task, stored.summary, example)
    if model.noise_size:
        _compute_in_double(model)
    is_for_challenge = challenge_files.applies(stored, output)
    if is_for_challenge:
        keep = challenge_files.with_incident_energies(keep, chunks())
    copied, noise = CopiedBranches(chunks(), keep), Noise(seed, model.noise_size)
    tally = Tally(is_drawn=bool(model.noise_size))
    step = max(1, CHUNK_CELLS // (stored.summary.inputs.size + stored.summary.targets.size))
    with (
        output.open("w+b") as handle,
        WRITERS[output.suffix](handle, stored.header.trees["targets"] or DEFAULT_TREE) as append,
    ):
        for chunk in chunks():
            cells, dropped = chunk.read()
            centres, beside = _centres(chunk.entries), copied.read(chunk.entries)
            tally.events += len(cells)
            tally.undefined += int((~np.isfinite(cells).all(1)).sum())
            tally.dropped += dropped
            for start in range(0, len(cells), step):
                rows = np.arange(len(cells)) // step == start // step
                own = _predicted(model, noise, cells[rows]) | _rows(centres, rows)
                columns = {_unused(name, beside): one for name, one in own.items()} | _rows(beside, rows)
                append(challenge_files.flattened(columns) if is_for_challenge else columns)
        if not tally.events:
            raise InputError(f"--input: no events in {', '.join(files)}.")
    return tally


def _compute_in_double(model: BranchModel) -> None:
    """Run the model in float64, since float32's last digit varies with the batch size and can tip a draw.

    Quantised layers return float32, so each layer's input and output are converted.
    """
    for layer in model.double().modules():
        if isinstance(layer, LAYERS):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            layer.register_forward_hook(lambda _, inputs, output: output.double())


def _predicted(model: BranchModel, noise: Noise, cells: np.ndarray) -> Columns:
    """Return the predictions for (events, cells). Those of an event with a missing input are NaN."""
    undefined = ~np.isfinite(cells).all(1)
    cells = np.where(undefined[:, None], 0, cells)
    starts = range(0, len(cells), _BATCH_EVENTS)
    batches = [model.run(model.branches(cells[start : start + _BATCH_EVENTS], noise)) for start in starts]
    outputs = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    for output in outputs:
        output[undefined] = np.nan
    scored = len(outputs) - len(model.further_names)
    columns: Columns = dict(model.task.predicted_branches(model.summary, outputs[:scored]))
    for name, output in zip(model.further_names, outputs[scored:], strict=True):
        columns[_unused(name, columns)] = output
    return columns


def _centres(entries: EntryRange) -> Columns:
    """Return where each event's window lies, if it is centred."""
    is_centred = any(one.centre for one in entries.request.source.collections)
    centres = HitLists(entries).centres if is_centred else {}
    return {f"centre_{name}": values for name, values in centres.items()}


def _unused(name: str, copied: Columns) -> str:
    return _unused(f"predicted_{name}", copied) if name in copied else name


def _rows(columns: Columns, flags: np.ndarray) -> Columns:
    return {name: values[flags] for name, values in columns.items()}
