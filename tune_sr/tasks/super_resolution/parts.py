"""Find out from the inputs whether several target images are layers, or parts of each cell's energy."""

from dataclasses import replace

import numpy as np

from tune_sr.data.layout import Layout, blocks, parents
from tune_sr.data.parts import named_parts, possible_parts, stated_parts, unclear_parts, with_parts_to_coarsen
from tune_sr.data.splitting.splits import Split
from tune_sr.data.storage.cache import block_sums
from tune_sr.spec.data import Data

_EVENTS = 256
_CLEAR_MAJORITY = 0.75  # of the events that prefer one reading or the other

Reading = tuple[Layout, Layout]  # one interpretation of the data: the layouts of inputs and targets


def layouts_with_parts(train: Split, data: Data) -> Reading:
    """Return the layouts of the coarse and the fine image, with their parts.

    `data.parts` decides if it is set. Otherwise the events do, and where they cannot, the branches' names.
    """
    coarse, fine = train.events.layouts[0].image, train.events.layouts[1]
    if data.inputs and data.inputs.coarsen:
        return coarse, with_parts_to_coarsen(fine, data.inputs.coarsen, data)
    named = named_parts(fine, stated_parts(fine, data))
    parts = named or 1
    readings = [(coarse, replace(fine, parts=parts))]
    if coarse.divides_into(parts):
        readings.append((replace(coarse, parts=parts), replace(fine, parts=parts)))
    if not data.parts:
        readings += [(coarse, replace(fine, parts=other)) for other in (1, *possible_parts(fine))]
    distinct = _distinct([reading for reading in dict.fromkeys(readings) if blocks(*reading)])
    if len(distinct) < 2:
        return (distinct or readings)[0]
    agreement = np.array([_agreement(train.sample(_EVENTS), *reading) for reading in distinct])
    best = int(agreement.sum(1).argmax())
    leads = agreement[best] - np.delete(agreement, best, axis=0)
    if ((leads > 0).sum(1) > _CLEAR_MAJORITY * (leads != 0).sum(1)).all():
        return distinct[best]
    if named is None:
        raise unclear_parts(fine)
    return distinct[0]


def _distinct(readings: list[Reading]) -> list[Reading]:
    """Keep the first of those readings that sum the same fine cells into each coarse cell."""
    found: dict[bytes, Reading] = {}
    for reading in readings:
        found.setdefault(parents(*reading)[0].tobytes(), reading)
    return list(found.values())


def _agreement(sample: Split, coarse: Layout, fine: Layout) -> np.ndarray:
    """Return each event's cosine similarity between its inputs and the sums of their fine cells."""
    parent, found = parents(coarse, fine)[0], []
    for positions in sample.chunks(most=32):
        inputs, targets = sample.hits(positions)
        sums, values = block_sums(targets, parent, len(positions), coarse.size), inputs.value.astype(float)
        product, squares = (
            np.bincount(inputs.event, values * other, len(positions))
            for other in (sums[inputs.event, inputs.cell], values)
        )
        lengths = np.sqrt(squares * np.square(sums).sum(1))
        found.append(product / np.where(lengths > 0, lengths, 1))
    return np.concatenate(found)
