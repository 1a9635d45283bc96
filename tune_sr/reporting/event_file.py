"""Encode TensorBoard events as bytes, since a run need not be a local folder."""

import io
import math
import time
from collections.abc import Mapping

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from tune_sr.tasks.figures import BoardImage
from tune_sr.training.job import TensorHistogram


class EventFile:
    """Events to write or to append. A SummaryWriter would take as long for them as a stack trains."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._write(Event(file_version="brain.Event:2"))

    @property
    def content(self) -> bytes:
        return self._buffer.getvalue()

    def add(self, summary: Summary, step: int) -> None:
        self._write(Event(summary=summary, step=step))

    def add_scalars(self, prefix: str, values: Mapping[str, float], step: int) -> None:
        """Add the finite ones of these values, as one event."""
        finite = [(prefix + name, value) for name, value in values.items() if math.isfinite(value)]
        self.add(Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in finite]), step)

    def add_image(self, image: BoardImage, step: int) -> None:
        self.add(summaries.image(image.tag, image.pixels, dataformats="HWC"), step)
        self.add(summaries.text(image.tag, image.description), step)

    def add_histogram(self, tag: str, histogram: TensorHistogram, step: int) -> None:
        counts, edges = histogram
        centres = (np.array(edges[1:]) + edges[:-1]) / 2
        moments = sum(counts), centres @ counts, centres**2 @ counts
        self.add(summaries.histogram_raw(tag, edges[0], edges[-1], *moments, edges[1:], counts), step)

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._buffer).write(event.SerializeToString())
