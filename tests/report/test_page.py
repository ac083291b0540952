"""The page, in a real browser, from results that the commands wrote."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from statistics import fmean
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcrc.cli.main import run
from fedcrc.federation.results import Result
from fedcrc.report import labels
from fedcrc.report.page import write_page
from fedcrc.storage import read_json
from tests import organs

SYNTHETIC = ["engine=inline", "data.shape=[12,12,12]", "data.truth_cases=40", "grid.size=60"]
SIZES = "data.sizes=[6,30,120,0]"
COMMANDS = {
    "comparison": ["simulate", SIZES],
    "one": ["simulate", "strategy=hierarchical", "data.sizes=[20,30,40,50,60,70]"],
    "lagrangian": ["simulate", SIZES, "strategy=lagrangian"],
    "loso": ["simulate", SIZES, "strategy=shrinkage", "strategy.n0=loso"],
    "none certified": ["simulate", SIZES, "strategy=local", "alpha=0.001"],
    "ensemble": ["simulate", SIZES, "strategy=ltt_ensemble", "alpha=0.2"],
    "ensemble per site": [
        *("simulate", SIZES, "strategy=ltt_ensemble", "alpha=0.2"),
        *("strategy.per_site=true", "strategy.family=both"),
    ],
    "nothing passes": ["simulate", SIZES, "strategy=ltt_ensemble", "alpha=0.001"],
    "calibrate": ["calibrate", SIZES],
    "no curves": ["calibrate", SIZES, "strategy=threshold_average"],
    "sweep": [
        *("sweep", "data.sizes=[6,30,120]", "strategy=shrinkage"),
        *("strategy.n0=1,9,50,loso", "alpha=0.1,0.2", "seed=1,2"),
    ],
    "sweep of names": ["sweep", SIZES, "strategy=pooled,local", "sets=margin,threshold"],
    "sweep of sites": ["sweep", SIZES, "strategy=pooled,local", "data.sites=2,4"],
    "sweep with nothing held out": [
        "sweep",
        "data.sizes=[3,3]",
        "strategy=pooled",
        "alpha=0.2,0.3",
    ],
    "sweep of seeds": ["sweep", SIZES, "strategy=pooled", "seed=1,2"],
}
FIGURES = {
    "comparison": {"comparison", "risk", "size", "levels"},
    "ensemble": {"sites", "levels", "ensemble"},
    "no curves": {"levels"},  # the weights alone
    "sweep": {"along-n0", "along-alpha", "sites", "levels"},
    "sweep of sites": {"along-data.sites", "comparison", "risk", "size", "levels"},
}
ODD_NAMES = [
    "<b>St</b> & '\"",
    r"$\frac{a$ $x^2$",
    "_north",
    "北京协和医院 مستشفى",
    "a\x07\n\u202eb{{7*7}}",
    "W" * 200,
]
# Texts that leave their figure or lie on each other, and whatever makes the page scroll sideways.
OVERFLOWS = """() => {
  const found = [];
  for (const svg of document.querySelectorAll('svg')) {
    const frame = svg.getBoundingClientRect();
    const texts = [...svg.querySelectorAll('text')].map(t => [t, t.getBoundingClientRect()]);
    texts.forEach(([text, a], i) => {
      if (a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - 1
          || a.bottom > frame.bottom + 1) found.push(text.textContent);
      for (const [other, b] of texts.slice(0, i))
        if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
            && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4)
          found.push(`${text.textContent} on ${other.textContent}`);
    });
  }
  for (const box of [document.documentElement, ...document.querySelectorAll('.wide')])
    if (box.scrollWidth > box.clientWidth) found.push(box.parentNode.id || 'the page');
  return found;
}"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")

    def make(name):
        if not (folder := root / name).exists():
            assert run([*COMMANDS[name], *SYNTHETIC, f"out={folder}"]) == 0
        return folder

    return make


def table(page, name):
    header, *rows = page.locator(f"#table-{name} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return [dict(zip(header, row, strict=True)) for row in rows if row != header]


def stored(folder):
    return json.loads((folder / "result.json").read_text())


def renamed(folder, sources):
    """The folder's result, with each new name standing for one of its sites."""
    result = read_json(folder / "result.json", Result)

    def moved(by_site):
        return {new: by_site[old] for new, old in sources.items() if old in by_site}

    runs = tuple(
        replace(r, sites=moved(r.sites), calibration=replace(c, sites=moved(c.sites)))
        for r in result.runs
        for c in [r.calibration]
    )
    return replace(result, runs=runs, curves=moved(result.curves))


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", COMMANDS)
def test_every_kind_of_result_draws_with_nothing_overflowing(name, made, opened):
    page = opened(made(name))
    assert page.evaluate(OVERFLOWS) == []
    assert "synthetic" in page.inner_text(".synthetic")
    assert not re.search(r"\bnan\b|=None", page.inner_text("body"))
    files = list(made(name).glob("figures/*.svg"))
    assert len(files) == page.locator("svg").count()
    assert all(
        "synthetic data" in "".join(ElementTree.parse(f).getroot().itertext()) for f in files
    )
    if name in FIGURES:
        assert {file.stem for file in files} == FIGURES[name]


def test_the_sites_numbers_are_those_of_the_last_run(made, opened):
    page, last = opened(made("comparison")), stored(made("comparison"))["runs"][-1]
    assert page.inner_text("h1").startswith("With hierarchical")
    assert page.inner_text("#assumption") == last["calibration"]["assumption"]
    rows = {row["Site"]: row for row in table(page, "sites")}
    assert rows.keys() == last["sites"].keys()
    site, level, row = (
        last["sites"]["site-03"],
        last["calibration"]["sites"]["site-03"],
        rows["site-03"],
    )
    low, high = (100 * end for end in site["interval"])
    assert (
        row["Voxels missed (95% interval)"]
        == f"{site['figures']['risk']:.1%} ({low:.1f} to {high:.1f})"
    )
    assert row["True risk"] == f"{site['true_risk']:.1%}"
    assert row["Size"] == "{stretch:.1f}x ({volume:.2g} ml)".format(**site["figures"])
    assert (int(row["Cases"]), int(row["Tested"])) == (level["n"], site["figures"]["n"])
    threshold = float(re.match(r"p >= ([\d.]+)", row["Outline"])[1])
    assert threshold == pytest.approx(level["threshold"], rel=0.01)


def test_the_marks_lie_at_the_sites_risks(made, opened):
    page, (only,) = opened(made("one")), stored(made("one"))["runs"]
    panel = page.locator("#figure-sites svg")
    centres = """items => items.map(item => {
      const box = item.getBoundingClientRect();
      return [item.textContent, box.x + box.width / 2, box.y + box.height / 2];
    })"""
    texts = {text: (x, y) for text, x, y in panel.locator("text").evaluate_all(centres)}
    marks = np.array([at for _, *at in panel.locator("use").evaluate_all(centres)])
    zero, tenth = texts["0%"][0], texts["10%"][0]
    for name, site in only["sites"].items():
        y = texts[f"{name} ({only['calibration']['sites'][name]['n']})"][1]
        for risk in (site["figures"]["risk"], site["true_risk"]):
            x = zero + (tenth - zero) * risk / 0.1
            assert np.any((abs(marks - (x, y)) < (1, 4)).all(axis=1))


def test_a_sweep_averages_over_seeds_and_names_its_best_at_one_alpha(made, opened):
    page, verdicts = opened(made("sweep")), {}
    for one in stored(made("sweep"))["runs"]:
        key = one["settings"]["alpha"], one["settings"]["strategy.n0"]
        verdicts.setdefault(key, []).append(one["verdict"])
    means = {
        key: {f: fmean(v[f] or 0 for v in own) for f in own[0]} for key, own in verdicts.items()
    }
    rows = {row["Strategy"]: row for row in table(page, "comparison")}
    assert len(rows) == len(means) == 8
    for (alpha, n0), mean in means.items():
        row = rows[f"shrinkage alpha={alpha} n0={n0}"]
        assert row["Size"].startswith(f"{mean['stretch']:.2f} ± ")
        assert row["True worst"].startswith(f"{100 * mean['worst_true_fnr']:.1f} ± ")
        assert tuple(float(row[key].split()[0]) for key in ("Sites over", "Truly over")) == (
            mean["over"],
            mean["truly_over"],
        )
    ranks = {
        n0: (m["truly_over"] + m["uncertified"], m["stretch"])
        for (alpha, n0), m in means.items()
        if alpha == 0.1
    }
    best = min(ranks, key=ranks.get)
    assert page.inner_text("h1").startswith(f"At α = 10%, shrinkage n0={best} left")


def test_each_structure_has_a_part_with_all_three_figures(tmp_path, browser):
    root = organs.write(tmp_path / "in", {"north": 30, "south": 12})
    words = ["data=folders", f"data.root={root}", *organs.WORDS, "structures.spleen.loss=patients"]
    assert run(["calibrate", *words, f"out={tmp_path}/out"]) == 0
    page = browser.new_page(viewport={"width": 1000, "height": 800})
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.evaluate(OVERFLOWS) == []
    assert page.locator("main h1").all_inner_texts() == list(organs.NAMES)
    for name in organs.NAMES:
        header = " ".join(page.locator(f"#table-{name}-sites th").all_inner_texts())
        assert all(title in header for title in ("Voxels", "Lesions", "Patients over 20%"))
        assert page.locator(f"#figure-{name}-sites svg").count() == 1
    assert "1 patient in 10" in page.locator(".guarantee").nth(1).inner_text()


def test_an_ensemble_shows_each_trajectory(made, opened):
    page, (only,) = opened(made("ensemble")), stored(made("ensemble"))["runs"]
    rows = table(page, "ensemble")
    candidates = only["calibration"]["candidates"]
    assert [row["FPR"] for row in rows] == [f"{one['fpr']:.2%}" for one in candidates]
    assert [row["Held-out risk"] for row in rows] == [f"{t['risk']:.2%}" for t in only["trials"]]
    assert [row[""] == "chosen" for row in rows] == [one["chosen"] for one in candidates]


def test_only_figures_on_the_calibration_cases_are_called_descriptive(made, opened):
    assert "descriptive" in opened(made("calibrate")).inner_text(".cautions")
    assert "descriptive" not in opened(made("one")).inner_text("body")


def test_a_partial_run_says_who_was_left_out(made, opened, tmp_path):
    result = read_json(made("one") / "result.json", Result)
    partial = replace(result.runs[0].calibration, left_out={"<east>": "it timed out"})
    write_page(replace(result, runs=(replace(result.runs[0], calibration=partial),)), tmp_path)
    assert "Left out: <east> (it timed out)" in opened(tmp_path).inner_text(".cautions")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["one", "comparison"])
def test_site_names_stay_text(name, made, opened, tmp_path):
    sources = {new: f"site-0{1 + i % 3}" for i, new in enumerate(ODD_NAMES)}
    write_page(renamed(made(name), sources), tmp_path)
    page = opened(tmp_path)
    expected = {*ODD_NAMES[:4], r"a\x07\n\u202eb{{7*7}}", ODD_NAMES[5]}
    assert {row["Site"] for row in table(page, "sites")} == expected
    assert page.locator("b, script").count() == 0
    assert page.evaluate(OVERFLOWS) == []
    legend = set(ElementTree.parse(tmp_path / "figures/levels.svg").getroot().itertext())
    assert expected - {ODD_NAMES[5]} <= legend
    assert r"$\frac{a$ $x^2$ (" in page.text_content("#figure-sites, #figure-risk")


def test_a_thousand_sites_are_all_there_on_a_few_pages(made, opened, tmp_path):
    sources = {f"hospital {i}": f"site-0{1 + i % 4}" for i in range(1000)}
    write_page(renamed(made("comparison"), sources), tmp_path)
    page = opened(tmp_path)
    assert {row["Site"] for row in table(page, "sites")} == sources.keys()
    assert page.evaluate(OVERFLOWS) == []
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 7


def test_it_fits_paper_and_a_phone(made, opened):
    page = opened(made("comparison"))
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 672, "height": 1000})  # A4 within the margins
    assert page.evaluate(OVERFLOWS) == []
    assert all(figure.bounding_box()["height"] < 930 for figure in page.locator("figure").all())
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 4


@pytest.mark.parametrize("values", ["probabilities", "labels"])
def test_no_case_or_path_is_named_in_what_the_coordinator_gets(tmp_path, values):
    rng = np.random.default_rng(0)
    for site in ("north", "south"):
        for i in range(12):
            mask = rng.random((16, 16)) < 0.3
            scores = 0.6 * mask + 0.4 * rng.random((16, 16))
            for kind, array in ("masks", mask), ("net", mask if values == "labels" else scores):
                (folder := tmp_path / "ward" / site / kind).mkdir(parents=True, exist_ok=True)
                np.save(folder / f"JaneDoe{i}.npy", array)
    out = tmp_path / "out"
    data = ["data=folders", f"data.root={tmp_path / 'ward'}", f"data.values={values}"]
    assert run(["calibrate", *data, f"out={out}"]) == 0
    text = "".join(f.read_text() for f in (out / "report.html", *out.glob("figures/*")))
    assert "north" in text
    assert not re.search("JaneDoe|/ward|<image|synthetic data", text)


def test_report_redraws_the_same_files_whatever_the_users_matplotlibrc(made, tmp_path):
    shutil.copy(made("one") / "result.json", tmp_path)
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\naxes.facecolor: black\n")
    code = (
        "import sys; from fedcrc.cli.main import run; assert run(['report', '.', '--pdf']) == 0;"
        "assert not {'flwr', 'numba', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for name in ("report.html", "figures/sites.svg"):
        assert (tmp_path / name).read_bytes() == (made("one") / name).read_bytes()
    assert (tmp_path / "figures/levels.pdf").read_bytes().startswith(b"%PDF")


def test_report_refuses_a_folder_without_a_whole_result(made, tmp_path, capsys):
    assert run(["report", str(tmp_path)]) == 1
    assert "result.json does not exist" in capsys.readouterr().err
    (tmp_path / "result.json").write_text(json.dumps({**stored(made("one")), "runs": []}))
    assert run(["report", str(tmp_path)]) == 1
    assert "as fedcrc wrote it" in capsys.readouterr().err


@given(st.lists(st.text(), unique=True, max_size=5), st.integers(0, 60))
def test_labels_are_visible_short_and_distinct(names, padding):
    fitted = labels.fitted([f"{'x' * padding}{name}{'y' * padding}" for name in names])
    assert len(set(fitted)) == len(names)
    assert all(label.isprintable() and labels.width(label) <= labels.MOST_WIDTH for label in fitted)
