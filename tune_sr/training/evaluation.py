"""One pass over a part of the data, in eval mode and without gradients."""

import numpy as np
import torch

from tune_sr.data.events import Part
from tune_sr.tasks.base import Objective, Rows, join
from tune_sr.training.devices import Team

ALONE = Team()


@torch.no_grad()
def evaluate(objective: Objective, part: Part, batch_size: int, team: Team = ALONE) -> Rows:
    """The rows of all events in order. Workers take whole batches, so none is padded or counted twice."""
    objective.eval()
    # Without gradients, four times the events take no more room.
    chunks = list(part.chunks(most=4 * batch_size))
    mine = chunks[len(chunks) * team.rank // team.size : len(chunks) * (team.rank + 1) // team.size]
    rows: Rows = {}
    for positions in mine:
        for name, values in objective.rows(objective.batch(part, positions)).items():
            # Filled in place: small arrays kept between the batches' large ones would pin the heap.
            if name not in rows:
                rows[name] = np.empty((sum(map(len, mine)), *values.shape[1:]), values.dtype)
            rows[name][positions - mine[0][0]] = values
    return join(team.gather(rows))
