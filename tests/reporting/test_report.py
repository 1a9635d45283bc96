import os
import re
import shutil
import subprocess
import warnings
from html.parser import HTMLParser

import matplotlib
import pandas as pd
import pytest
from helpers import ROOT, Interrupted, blobs, merged, search_serially, showers
from matplotlib.backends.backend_agg import FigureCanvasAgg

from tune_sr import InputError
from tune_sr.reporting import report
from tune_sr.reporting.numbers import numbers_of
from tune_sr.reporting.quality_figures import quality
from tune_sr.results import text
from tune_sr.study.space import load_space
from tune_sr.support.plot_style import styled


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data


def test_the_report_leads_with_the_verdict_and_needs_no_other_file(shower_run):
    _, out, results = shower_run
    page = Page((out / "report.html").read_text())
    best = results.rounds.iloc[2]
    parts = [
        "Recommended: round 2, the smallest network within 1000% of the dense one",
        f"It takes {best['nonzero_weights']} nonzero weights (33.",
        f"test misplaced energy is {best['test_misplaced_energy']:.4f}",
        "On 6 test events, the difference from the dense network lies between "
        f"{best['test_misplaced_energy_diff_low']:+.4f}",
        "after 6 epochs in all against 2",
        "Quality against nonzero weights",
        "The inputs hold L2 at full resolution already",
        "Quality against other costs",
        "Rounds",
        "Sparsity by layer",
        "Hyperparameters",
        "Learning curves",
        "Physics",
        "Events",
        "Failed trials",
        "Reproducing",
    ]
    assert re.search(".*".join(map(re.escape, parts)), page.words, re.DOTALL)
    assert "misplaced energy L2 (copied)" in page.words and "energy resolutionby construction" in page.words
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")
    ]
    assert len(links) > 15 and all(link.startswith("data:") for link in links)


def test_a_classifiers_report_with_pdf_figures(blob_run, run_cli, tmp_path):
    run_cli("report", blob_run[1], "--output", tmp_path / "r.html", "--figures", tmp_path / "figures")
    for name in (
        "quality_nonzero_weights",
        "quality_latency_us",
        "class_accuracy",
        "confusion",
        "roc_2",
        "importances",
    ):
        assert (tmp_path / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "random_mask" in Page((tmp_path / "r.html").read_text()).words
    assert all(len(pd.read_csv(path.with_suffix(".csv"))) for path in (tmp_path / "figures").glob("*.pdf"))
    drawn, rounds = pd.read_csv(tmp_path / "figures/quality_nonzero_weights.csv"), blob_run[2].rounds
    points = drawn.query("series == 'pruning rounds'")
    assert points["x"].tolist() == rounds["nonzero_weights"].tolist() and "narrow" in set(drawn["series"])
    assert points["y_high"].tolist() == pytest.approx(
        rounds["test_accuracy_mean"] + rounds["test_accuracy_std"]
    )


def test_in_a_journals_style_all_text_lies_inside_a_column_and_no_legend_covers_anything(shower_run):
    tables = shower_run[2]._tables
    with styled("ATLAS"), warnings.catch_warnings(action="ignore"):
        assert matplotlib.rcParams["xtick.direction"] == "in"
        panels = [
            *quality([tables]),
            *(one for section in report._sections(tables) for one in section.panels),
        ]
        for panel in panels:
            figure = panel.figure
            renderer = FigureCanvasAgg(figure).get_renderer()
            left, bottom, right, top = figure.get_tightbbox(renderer).extents
            assert min(left, bottom) > -0.02 and right < 3.42 and top < figure.get_figheight() + 0.02, (
                panel.name
            )
            boxes = [legend.get_window_extent(renderer) for legend in figure.legends]
            assert not any(box.overlaps(axes.bbox) for box in boxes for axes in figure.axes), panel.name
            assert len(numbers_of(panel)), panel.name
    by_layer = numbers_of(next(one for one in panels if one.name == "misplaced_by_layer"))
    drawn = by_layer.query("series == 'round 2' and x == 3").iloc[0]
    assert drawn["y_low"] == pytest.approx(tables.rounds["test_misplaced_energy_L3_low"][2])
    histogram = numbers_of(next(one for one in panels if one.name == "histogram_occupancy"))
    assert (
        set(histogram["y_label"]) == {"events per bin", "/ truth"}
        and histogram["series"].str.contains("above").any()
    )


def test_an_unknown_style_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"plots\.style: unknown style 'CSM'.*CMS"):
        load_space(blobs(tmp_path, plots={"style": "CSM"}))


@pytest.mark.parametrize(
    ("steps", "words"), [(0, "No round is complete yet"), (1, "1 running"), (5, "Recommended so far")]
)
def test_an_unfinished_run_has_a_table_and_a_report(tmp_path, run_cli, steps, words):
    with pytest.raises(Interrupted):
        search_serially(showers(pruning={"rounds": 1}), tmp_path, stop_after=steps)
    run_cli("report", tmp_path)
    assert words in (tmp_path / "report.html").read_text()
    assert words in " ".join(run_cli("compare", tmp_path).split())


def test_the_report_that_a_search_leaves_says_it_is_finished(shower_run):
    words = Page((shower_run[1] / "report.html").read_text()).words
    assert "Recommended: round" in words and "running or was interrupted" not in words


def test_several_runs_show_their_differences(shower_run, blob_run, run_cli, tmp_path):
    space, out, _ = shower_run
    search_serially(merged(space, {"seed": 5, "pruning": {"sparsity": [0.5]}}), tmp_path / "other")
    run_cli("report", out, tmp_path / "other", "--output", tmp_path / "r.html")
    for shown in (run_cli("compare", out, tmp_path / "other"), (tmp_path / "r.html").read_text()):
        assert "seed: 0 in run; 5 in other" in shown
        assert "the splits into" in shown and "the data differ" not in shown
    assert "the data differ" in run_cli("compare", out, blob_run[1])
    assert run_cli("compare", out, tmp_path / "other", "--csv").splitlines()[-1].startswith("other,1,0.5")
    assert r"97.0\% &" in run_cli("compare", out, "--latex")
    assert "| 97.0% |" in run_cli("compare", out, "--markdown")


def test_text_stays_text_in_tables():
    table = pd.DataFrame({"=a": ["=1+1", " @x", "a|b_c%\\", -1.5]})
    assert text.to_csv(table).splitlines() == ["'=a", "'=1+1", "' @x", "a|b_c%\\", "-1.5"]
    assert r"| a\|b\_c%\\ |" in text.to_markdown(table)
    assert r"a\textbar{}b\_c\%\textbackslash{}" in text.to_latex(table)


PROBE = """<!DOCTYPE html><iframe src="run/report.html" width={width} style="border:0" onload="
const page = this.contentDocument, images = [...page.images];
document.body.textContent = ['scripts', page.scripts.length, 'title', page.title.slice(0, 7),
  'images', images.length > 5,
  'drawn', images.every(i => i.naturalWidth > 0), 'fits', page.documentElement.scrollWidth <= {width},
  'text', page.body.textContent.includes('<script>')].join(' ')"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium")
def test_in_a_browser_it_fits_a_phone_and_error_texts_stay_text(tmp_path):
    model = {"name": f"{ROOT}/tests/data/own/mine.py:Net", "broken": {"grid": [True, False]}}
    search_serially(
        blobs(tmp_path, model=model, data={"unit": "$x^$<b>"}, pruning={"rounds": 1}),
        tmp_path / "run",
        publish=True,
    )
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync"
    )
    flags += " allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    for width in (360, 1280):
        (tmp_path / "probe.html").write_text(PROBE.format(width=width))
        arguments = [
            *(f"--{flag}" for flag in flags.split()),
            f"--user-data-dir={tmp_path}/profile",
            (tmp_path / "probe.html").as_uri(),
        ]
        shown = subprocess.run(["chromium", *arguments], capture_output=True, text=True, timeout=120).stdout
        assert "scripts 0 title tune_sr images true drawn true fits true text true" in shown
