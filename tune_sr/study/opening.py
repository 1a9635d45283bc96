"""Open the files and Datasets that a space names."""

from tune_sr.data.opening import OpenData
from tune_sr.data.selection.pairs import open_pairs
from tune_sr.spec.space import Space
from tune_sr.store.code import UserCode
from tune_sr.tasks import task_named


def open_data(space: Space, code: UserCode) -> OpenData:
    """Decode the files, and read each Dataset once. Only a Dataset needs torch to be imported."""
    settings, roles = space.settings, task_named(space.settings.task).roles
    pairs = open_pairs(settings.data, roles, settings.seed)
    if len(pairs) == len(settings.data.by_split()):
        return OpenData(settings.data, roles, pairs)
    from tune_sr.data.splitting.scans import scan_datasets
    from tune_sr.study.checks.arguments import check_arguments

    check_arguments(space, code)
    scans = scan_datasets(settings.data, roles, settings.seed, code.load)
    return OpenData(settings.data, roles, pairs, scans)
