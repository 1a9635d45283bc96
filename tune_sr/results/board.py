"""TensorBoard logs. They are written from the records, so a resume neither drops nor repeats an epoch."""

import io
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from tune_sr.data.facts import Facts
from tune_sr.results.tables import hyperparameters
from tune_sr.spec.settings import Settings
from tune_sr.store.records import TrialRecord
from tune_sr.store.run import Experiment
from tune_sr.training.job import Report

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


def _scalars(values: Mapping[str, Any]) -> list[Summary.Value]:
    return [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items() if value is not None]


def _epoch(row: dict[str, Any]) -> tuple[int, list[Summary.Value]]:
    names = [
        name for name in row if name.startswith(("train_", "val_", "lr")) and not name.endswith("_seconds")
    ]
    return row["epoch"], _scalars(
        {_TAGS.get(name, f"Plots/{name[0].upper()}{name[1:]}"): row[name] for name in names}
    )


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
    if progress := report.progress:
        tags = {"Progress/Train_Loss": progress["loss"], "Progress/Learning_Rate": progress["lr"]}
        extras.append((int(progress["samples"]), _scalars(tags)))
    for tag, (counts, edges) in report.histograms.items():
        centres = (np.array(edges[1:]) + edges[:-1]) / 2
        moments = {"num": sum(counts), "sum": centres @ counts, "sum_squares": centres**2 @ counts}
        histogram = HistogramProto(
            min=edges[0], max=edges[-1], bucket_limit=edges[1:], bucket=counts, **moments
        )
        extras.append((len(record.epochs), [Summary.Value(tag=tag, histo=histogram)]))
    if extras:  # these are not in the record, so their file is never rewritten
        files.append(_file(experiment, record, "extras"), _encode(extras, first=True))


def add_round(experiment: Experiment, result: dict[str, Any], settings: Settings, facts: Facts) -> None:
    metric = settings.metric
    quality = {f"{split}_{metric}": result[split].get(metric) for split in ("val", "test")}
    sizes = {name: result[name] for name in ("sparsity", "nonzero_weights")}
    by_round = _scalars({f"Rounds/{name}": value for name, value in (quality | sizes).items()})
    by_sparsity = _scalars({f"Sparsity_per_mille/{name}": value for name, value in quality.items()})
    if not (experiment.replicate or experiment.control):
        by_round += _images(experiment, settings, facts)
    steps = [(experiment.round, by_round), (round(1000 * result["sparsity"]), by_sparsity)]
    folder = ".".join(
        [
            "rounds",
            *([f"replicate_{experiment.replicate}"] * bool(experiment.replicate)),
            *filter(None, [experiment.control]),
        ]
    )
    experiment.run.files.write(
        experiment.run.board(folder, f"round_{experiment.round:03}"), _encode(steps, first=True)
    )


def _images(experiment: Experiment, settings: Settings, facts: Facts) -> list[Summary.Value]:
    from matplotlib import colormaps
    from PIL import Image

    from tune_sr.results.pictures import displays

    values, colours = [], colormaps[settings.plots.colormap].with_extremes(bad="white")
    for number, display in enumerate(displays(experiment.pictures(), facts, settings.plots)):
        scale = (
            f"Layers {display.layers}; "
            f"{settings.plots.scale} scale from {display.norm.vmin:g} to {display.norm.vmax:g}."
        )
        for side, image in display.images.items():
            pixels = (
                colours(display.norm(np.ma.masked_invalid(image)), bytes=True)[..., :3]
                .repeat(2, 0)
                .repeat(2, 1)
            )
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, format="png")
            picture = Summary.Image(
                height=len(pixels), width=pixels.shape[1], colorspace=3, encoded_image_string=png.getvalue()
            )
            values.append(
                Summary.Value(
                    tag=f"Event_{number}/{side}",
                    image=picture,
                    metadata=SummaryMetadata(summary_description=scale),
                )
            )
    return values
