"""TensorBoard logs. They are written from the records, so a resume neither drops nor repeats an epoch."""

import io
import math
import time
from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from tune_sr.results.tables import hyperparameters
from tune_sr.store.records import EpochRow, TrialRecord
from tune_sr.store.run import Experiment, Winner
from tune_sr.tasks.figures import BoardImage
from tune_sr.training.job import Histogram, Report

_TAGS = {"train_loss": "Plots/Train_Loss", "val_loss": "Plots/Val_Loss", "lr": "Plots/Learning_Rate"}


def _encode(steps: Iterable[tuple[int, list[Summary.Value]]], *, first: bool = False) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    if first:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for step, values in steps:
        writer.write(
            Event(wall_time=time.time(), step=step, summary=Summary(value=values)).SerializeToString()
        )
    return buffer.getvalue()


def _scalars(values: Mapping[str, float]) -> list[Summary.Value]:
    return [
        Summary.Value(tag=tag, simple_value=value) for tag, value in values.items() if math.isfinite(value)
    ]


def _epoch(row: EpochRow) -> tuple[int, list[Summary.Value]]:
    values = row.metrics() | {"lr": row.lr}
    tags = {name: _TAGS.get(name, f"Plots/{name[0].upper()}{name[1:]}") for name in values}
    return row.epoch, _scalars({tags[name]: value for name, value in values.items()})


def _hparams(experiment: Experiment, record: TrialRecord) -> Summary.Value:
    start = plugin_data_pb2.SessionStartInfo(group_name=f"{experiment.name}/trial_{record.number}")
    for key, value in ({"round": experiment.round} | hyperparameters(record.config)).items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            start.hparams[key].number_value = value
        else:
            start.hparams[key].string_value = str(value)
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=start))
    return Summary.Value(
        tag=metadata.SESSION_START_INFO_TAG, metadata=SummaryMetadata.FromString(content.SerializeToString())
    )


def _file(experiment: Experiment, record: TrialRecord, name: str) -> str:
    return experiment.run.board(f"{experiment.name}/trial_{record.number}", name)


def rewrite_trial(experiment: Experiment, record: TrialRecord) -> None:
    steps = [(0, [_hparams(experiment, record)]), *map(_epoch, record.epochs)]
    experiment.run.files.write(_file(experiment, record, "epochs"), _encode(steps, first=True))


def add_report(experiment: Experiment, record: TrialRecord, report: Report) -> None:
    files = experiment.run.files
    if report.row and len(record.epochs) == 1:
        rewrite_trial(experiment, record)
    elif report.row:
        files.append(_file(experiment, record, "epochs"), _encode([_epoch(record.epochs[-1])]))
    extras = []
    if snapshot := report.snapshot:
        tags = {"Progress/Train_Loss": snapshot.loss, "Progress/Learning_Rate": snapshot.lr}
        extras.append((snapshot.samples, _scalars(tags)))
    for tag, histogram in report.histograms.items():
        extras.append((len(record.epochs), [_histogram(tag, histogram)]))
    if extras:  # these are not in the record, so their file is never rewritten
        files.append(_file(experiment, record, "extras"), _encode(extras, first=True))


def _histogram(tag: str, histogram: Histogram) -> Summary.Value:
    counts, edges = histogram
    centres = (np.array(edges[1:]) + edges[:-1]) / 2
    moments = {"num": sum(counts), "sum": centres @ counts, "sum_squares": centres**2 @ counts}
    proto = HistogramProto(min=edges[0], max=edges[-1], bucket_limit=edges[1:], bucket=counts, **moments)
    return Summary.Value(tag=tag, histo=proto)


def add_round(winner: Winner, metric: str, images: Iterable[BoardImage]) -> None:
    experiment, result = winner.experiment, winner.result
    quality = {f"val_{metric}": result.val[metric], f"test_{metric}": result.test.get(metric, math.nan)}
    sizes = {"sparsity": result.sparsity, "nonzero_weights": result.nonzero_weights}
    by_round = _scalars({f"Rounds/{name}": value for name, value in (quality | sizes).items()})
    by_round += map(_image, images)
    by_sparsity = _scalars({f"Sparsity_per_mille/{name}": value for name, value in quality.items()})
    steps = [(experiment.round, by_round), (round(1000 * result.sparsity), by_sparsity)]
    folder = "rounds"
    if experiment.replicate:
        folder += f".replicate_{experiment.replicate}"
    if experiment.control:
        folder += f".{experiment.control}"
    name = experiment.run.board(folder, f"round_{experiment.round:03}")
    experiment.run.files.write(name, _encode(steps, first=True))


def _image(image: BoardImage) -> Summary.Value:
    png = io.BytesIO()
    Image.fromarray(image.pixels).save(png, format="png")
    height, width, _ = image.pixels.shape
    picture = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png.getvalue())
    about = SummaryMetadata(summary_description=image.description)
    return Summary.Value(tag=image.tag, image=picture, metadata=about)
