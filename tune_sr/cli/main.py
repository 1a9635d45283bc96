"""Parse the command line and run its command. Nothing heavy is imported, so --help answers at once."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tune_sr.cli.streams import forgiving, open_closed_streams
from tune_sr.errors import InputError, SearchError, is_full, printable, redacted
from tune_sr.export.targets import FORMATS
from tune_sr.support.urls import hidden


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))


def _add_list(parser: argparse.ArgumentParser, name: str, metavar: str, text: str = "", **more: Any) -> None:
    parser.add_argument(name, nargs="+", action="extend", default=[], metavar=metavar, help=text, **more)


def _add_flag(parser: argparse.ArgumentParser, name: str, text: str) -> None:
    parser.add_argument(name, action="store_true", help=text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tune-sr", description="Tune and prune neural networks for particle physics.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
        )

    init = command("init", "write space.yaml here, for data files or for the bundled sample")
    init.add_argument("files", nargs="*", metavar="FILE")
    _add_list(init, "--target", "BRANCH", "what is to be predicted")
    init.add_argument("--task", help="with --target, where its values leave that open")
    check = command("check", "validate a space and its data, and try a training step")
    search = command("search", "run, resume or extend a search")
    for one in (check, search):
        one.add_argument("space", metavar="SPACE.yaml")
        one.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="replace a value of the space"
        )
    search.add_argument(
        "--out", metavar="RUN", help="a folder or an s3:// URI (default: runs/<the space's name>)"
    )
    search.add_argument(
        "--address", help="a Ray cluster's HOST:PORT, or auto (default: RAY_ADDRESS, or a Ray of its own)"
    )
    compare = command("compare", "print the table of rounds, also of a running search")
    forms = compare.add_mutually_exclusive_group()
    summaries = {"csv": "every column, as CSV", "markdown": "as Markdown", "latex": "as a LaTeX tabular"}
    for form, summary in summaries.items():
        forms.add_argument(f"--{form}", dest="format", action="store_const", const=form, help=summary)
    report = command("report", "write the report as one HTML file")
    report.add_argument(
        "--output", metavar="FILE", help="default: RUN/report.html, or ./report.html for several runs"
    )
    report.add_argument(
        "--figures", metavar="FOLDER", help="also save each figure there as a PDF, and its numbers as CSV"
    )
    for one in (compare, report):
        one.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--style", help="in place of plots.style: mplhep's or Matplotlib's, or a file")
    evaluate = command("evaluate", "score rounds on new events")
    evaluate.add_argument("run", metavar="RUN")
    _add_list(evaluate, "--input", "FILE")
    _add_list(evaluate, "--target", "FILE", "default: the inputs' files")
    _add_list(evaluate, "--round", "K", "default: all", type=int)
    evaluate.add_argument("--bin", metavar="BRANCH", help="score in bins of this branch, or of an expression")
    evaluate.add_argument(
        "--edges", nargs="+", type=float, metavar="X", help="default: five bins of equal counts"
    )
    _add_flag(evaluate, "--csv", "every metric, as CSV")
    predict = command("predict", "write a round's predictions for new events")
    _add_list(predict, "--input", "FILE", required=True)
    _add_list(predict, "--keep", "BRANCH", "copy these into the output")
    predict.add_argument(
        "--seed", type=int, metavar="N", help="for a model that draws its showers; default: 0"
    )
    export = command("export", "write a round's network for use without this package")
    exports = "a .c (with its .h), .onnx, .pt2 (torch.export), .pt (state dict) or .yaml (its space) file"
    for one, kinds in ((predict, "a .root, .h5 or .parquet file"), (export, exports)):
        one.add_argument("run", metavar="RUN")
        one.add_argument("--output", required=True, metavar="FILE", help=kinds)
        one.add_argument("--round", type=int, metavar="K", help="default: the recommended round")
    export.add_argument(
        "--format", choices=FORMATS, help="for a quantised round; all but qonnx write a folder"
    )
    export.add_argument("--part", help="the FPGA of such a folder; default: xcvu13p-flga2577-2-e")
    export.add_argument("--clock-period", type=float, metavar="NS", help="default: quantization.clock_period")
    export.add_argument("--reuse-factor", type=int, metavar="N", help="for hls4ml; default: 1")
    for one in (init, evaluate):
        _add_list(one, "--sample", "NAME=FILE", "a class's name, and a file or pattern that holds its events")
    for one in (init, evaluate, predict):
        one.add_argument("--tree", help="the tree to read, where a file has several")
    for one in (evaluate, predict):
        _add_flag(one, "--any-scale", "go on although the inputs' scale is far from the training's")
    for one in (init, search, report, predict, export):
        _add_flag(one, "--force", "replace files that tune-sr did not write, or edited ones (never an input)")
    for one in (search, evaluate, predict, export):
        _add_flag(one, "--trust-code", "run the code that someone else's search stored in the run")
    return parser


def entry() -> int:
    """Run the command as this process's main program, with signal handlers. Return the exit status."""
    open_closed_streams()
    arguments = _parser().parse_args()
    from tune_sr.support.processes import collect_rarely, stop_signals

    for number in set(stop_signals()) - {signal.SIGINT}:
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # unwinding removes partial files
    collect_rarely()
    if arguments.command != "search":
        return _run(arguments)
    from tune_sr.cli.supervisor import supervised

    _write_by_lines()
    sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)
    return supervised(lambda: _run(arguments), lambda process: _unlock(arguments, process))


def main(argv: Sequence[str]) -> int:
    return _run(_parser().parse_args(argv))


def _unlock(arguments: argparse.Namespace, process: int) -> None:
    """Release a killed search's lock, so that a launch on another host need not wait for it to expire."""
    from tune_sr.store.lock import release_dead
    from tune_sr.store.run import Run, default_location

    with contextlib.suppress(InputError, SearchError):
        release_dead(Run(arguments.out or default_location(arguments.space)), process)


def _write_by_lines() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)


def _run(arguments: argparse.Namespace) -> int:
    _write_by_lines()
    if arguments.command in ("predict", "evaluate"):  # `init` writes its URLs into the space as they are
        names = [name for name in ("input", "target", "sample") if name in arguments]
        vars(arguments).update(hidden({name: getattr(arguments, name) for name in names}))
    try:
        importlib.import_module(f"tune_sr.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        return _explain(error)
    return 0


def _explain(error: Exception) -> int:
    is_worded = isinstance(error, InputError | SearchError)
    is_the_systems = isinstance(error, OSError) and error.errno and not _in_user_code(error)
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    elif isinstance(error, OSError) and is_the_systems and is_full(error):
        print(printable(f"error: {_cannot_write(error)}"), file=sys.stderr)
    elif is_worded or is_the_systems:
        print(printable(f"error: {error}"), file=sys.stderr)
    else:
        print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


def _cannot_write(error: OSError) -> str:
    temporary = tempfile.gettempdir()
    if error.filename is None:
        return f"{error.strerror}. Make room where the output goes and in {temporary}, which TMPDIR names."
    remedy = "Make room there, or choose another place"
    if str(error.filename).startswith(f"{temporary}/"):
        remedy += "; TMPDIR names the place for temporary files"
    return f"cannot write {error.filename}: {error.strerror}. {remedy}."


def _in_user_code(error: BaseException) -> bool:
    ours = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    return any(not frame.filename.startswith(ours) for frame in traceback.extract_tb(error.__traceback__))
