"""One launch of a search: start a run or take it up again, and see it through."""

import io
import platform
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from tune_sr import resume
from tune_sr.data.facts import Facts
from tune_sr.data.pairs import Pair, open_pairs
from tune_sr.errors import InputError, listing
from tune_sr.results import Results
from tune_sr.results.monitor import Monitor
from tune_sr.spec.code import find_code
from tune_sr.spec.space import Space
from tune_sr.store.files import StorageError
from tune_sr.store.lock import Lease, locked
from tune_sr.store.run import Run
from tune_sr.tuning.session import Runner, Session

if TYPE_CHECKING:
    from tune_sr.problem import Problem

_PACKAGES = ("tune-sr", "torch", "ray", "optuna", "numpy", "pandas", "uproot", "torch-pruning", "onnxruntime")


def launch(space: Space, run: Run, address: str | None = None, runner: Runner | None = None) -> Results:
    """`runner` runs the trials in place of Ray Tune."""
    header = run.header()
    if header is None and (names := run.in_the_way()):
        raise InputError(
            f"{run.location} is not a run, and a search would overwrite its {listing(names)}. "
            "Choose another --out."
        )
    bundles, pairs = find_code(space), open_pairs(space.settings)
    digests, facts = (
        resume.content_digests(space.settings, pairs),
        Facts.from_json(header["facts"]) if header else None,
    )
    if header and facts:
        same_task = header["space"]["task"] == space.settings.task
        settings = space.with_defaults(facts.default_model) if same_task else space.settings
        resume.refuse_changes(run, header, settings, digests, bundles)
        if resume.is_finished(run, settings):
            print("This search is finished already.")
            return Results(run)

    with runner or Session(space.settings.resources, run, address) as session:
        from tune_sr.prepare import prepare  # from here on torch is needed
        from tune_sr.problem import Code

        problem = prepare(space, pairs, Code(bundles, run), facts)
        problem.parts  # noqa: B018 (refuses a changed split before anything is written)
        with locked(run) as lease, Monitor(run, problem.settings, problem.facts) as monitor:
            if run.header() != header:
                raise InputError(f"another launch has just changed {run.location}. Run the command again.")
            _record_start(run, header, problem, pairs, digests)
            monitor.launched(resumed=header is not None)
            try:
                _run_rounds(problem, run, monitor, lease, session)
            except BaseException as error:
                with suppress(StorageError):
                    lease.check()
                    run.log(f"Ended early: {str(error) or type(error).__name__}")
                    Results(run)._save_tables()
                raise
    return Results(run)


def _run_rounds(problem: "Problem", run: Run, monitor: Monitor, lease: Lease, session: Runner) -> None:
    from tune_sr.export.costs import measure_costs
    from tune_sr.results.report import render
    from tune_sr.rounds import Rounds

    with session:  # ends Ray before the lock is given up, and before latencies are measured
        Rounds(problem, run, monitor, partial(session.run_trials, problem, lease)).complete()
    lease.check()
    monitor.say("Measuring the rounds' size and latency, and writing the report.")
    run.save_note("costs", measure_costs(problem, run, monitor.warn))
    results = Results(run)
    results._finished = True  # the note comes last, so that a launch killed in between still gets its report
    results._save_tables()
    run.save_report(render([results]))
    run.save_note("finished", resume.extent(problem.settings))
    run.log("Finished.")


def _record_start(
    run: Run, old: dict[str, Any] | None, problem: "Problem", pairs: dict[str, Pair], digests: dict[str, str]
) -> None:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    text = io.StringIO()
    yaml = YAML()
    yaml.default_flow_style = None
    yaml.dump(problem.settings.model_dump(mode="json", exclude_none=True), text)
    main = pairs.get("main")
    header = {
        "space": problem.settings.model_dump(mode="json"),
        "facts": problem.facts.to_json(),
        "digests": digests,
        "trees": {side: getattr(main, side).tree if main else "" for side in ("inputs", "targets")},
        "code": {name: vars(bundle) for name, bundle in problem.code.bundles.items()},
        "versions": (old or {}).get("versions", versions),
    }
    run.reopen()
    run.save_header(header, text.getvalue())
    for bundle in problem.code.bundles.values():
        if bundle.root:
            run.save_code(bundle.digest, Path(bundle.root), bundle.files)
    run.log(f"Launched with {', '.join(f'{name} {version}' for name, version in versions.items())}.")
