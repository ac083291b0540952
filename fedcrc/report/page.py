"""`report.html` and `figures/`, drawn from a result alone."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedcrc.federation.calibration import SYNTHETIC_NOTE
from fedcrc.federation.configurations import Configuration, configurations, contenders
from fedcrc.federation.results import Result, Run
from fedcrc.report import opening, style, tables, words
from fedcrc.report.dial_figure import dial_plots
from fedcrc.report.labels import printable
from fedcrc.report.latex import as_latex
from fedcrc.report.level_figure import ensemble_plot, level_plots
from fedcrc.report.site_figures import site_plots
from fedcrc.report.style import Plot
from fedcrc.report.sweep_figures import sweep_plots
from fedcrc.report.tables import Table, by_cases
from fedcrc.storage import write_text

_MOST_DRAWN = 4  # structures; more get tables alone, which keeps the page short and quick


@style.styled()
def write_page(result: Result, folder: Path, pdf: bool = False, latex: bool = False) -> Path:
    """Write the page, and its figures as SVG. `pdf` adds them as PDF, and `latex` its tables."""
    parts = result.structures
    chapters = [_chapter(name, own, len(parts) <= _MOST_DRAWN) for name, own in parts.items()]
    drawn = {}
    for plot in (
        p for own in chapters for p in own["overview"] + own["details"] if isinstance(p, Plot)
    ):
        if result.synthetic:  # the mark travels with the file
            style.stamp(plot.figure, "synthetic data")
        text = style.svg(plot.figure, plot.name)
        write_text(folder / "figures" / f"{plot.name}.svg", text)
        drawn[plot.name] = Markup(text)  # matplotlib has escaped its text
        if pdf:
            style.save(plot.figure, folder / "figures" / f"{plot.name}.pdf")
    several = len(parts) > 1
    remarks = [*result.remarks, SYNTHETIC_NOTE if result.synthetic else ""]
    summary = tables.structure_table(result) if several and not result.averaged else None
    for part in (summary, *(p for own in chapters for p in own["overview"] + own["details"])):
        if latex and isinstance(part, Table):
            write_text(folder / "tables" / f"{part.name}.tex", as_latex(part, remarks))
    page = rendered(
        "page.html",
        result=result,
        answer=opening.across_structures(result) if several else chapters[0]["answer"],
        summary=summary,
        chapters=chapters,
        drawn=drawn,
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def rendered(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("fedcrc.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
    )
    return environment.get_template(template).render(**values)


def _chapter(name: str, result: Result, figures: bool) -> dict[str, Any]:
    """What the page shows of one structure."""

    def named(parts: Sequence[Plot | Table]) -> list[Plot | Table]:
        prefix = re.sub(r"[^\w+-]", "_", name) + ("-" if name else "")
        return [replace(part, name=prefix + part.name) for part in parts]

    every = configurations(result.runs)
    runs = _detailed(result, every)
    overview: list[Plot | Table] = []
    if result.runs[1:]:
        overview += [*dial_plots(every), *sweep_plots(every, result.partitioned)] if figures else []
        paired = tables.paired_table(every, result.partitioned)
        overview += [
            tables.comparison_table(every, result.partitioned),
            *([paired] if paired.rows else []),
        ]
        overview.append(tables.missed_table(result, every))
    return {
        "name": name,
        "calibration": runs[-1].calibration,
        "answer": opening.answer(result, every),
        "cautions": opening.cautions(result, runs[-1]),
        "labels": [words.label(one, result.runs) for one in runs],
        "overview": named(overview),
        "details": named(_details(result, runs, figures)),
        "curves": bool(result.curves),
        "settings": _settings(result, runs[-1]),
    }


def _settings(result: Result, run: Run) -> dict[str, Any]:
    calibration, split = run.calibration, result.command in ("simulate", "sweep")
    readings = [words.reading(site.inputs) for site in calibration.sites.values()]
    return {
        **{k: " or ".join(dict.fromkeys(r[k] for r in readings if k in r)) for k in readings[0]},
        **{f"data.{key}": value for key, value in result.population.items()},
        **{key: value for key, value in run.settings.items() if split or key != "seed"},
        **{f"strategy.{key}": value for key, value in calibration.options.items()},
        "loss": calibration.loss.name,
        **{
            f"loss.{key}": getattr(calibration.loss, key)
            for key in ("cover", "min_voxels", "limit")
        },
        "review": calibration.review_share,
        "sets": calibration.sets.name,
        "grid": calibration.grid.name,
        "grid.size": calibration.grid.size,
    }


def _detailed(result: Result, every: Sequence[Configuration]) -> Sequence[Run]:
    """The runs shown site by site; the last leads. Of a sweep: each strategy's best, one seed."""
    if not result.averaged:
        return result.runs
    best: dict[str, Run] = {}
    for one in contenders(every):
        best.setdefault(one.runs[0].strategy, one.runs[0])
    return list(best.values())[::-1]


def _details(result: Result, runs: Sequence[Run], figures: bool) -> list[Plot | Table]:
    run = runs[-1]
    parts: list[Plot | Table] = [*(site_plots(result, runs) if figures else ())]
    parts.append(tables.site_table(result, run))
    parts += level_plots(run.calibration, by_cases(run), result.curves) if figures else []
    parts += [tables.review_table(run)] if run.by_review else []
    if ensembles := [one for one in runs if one.calibration.candidates]:
        parts += [ensemble_plot(ensembles[-1])] if figures else []
        parts.append(tables.ensemble_table(ensembles[-1]))
    return [*parts, tables.promise_table(runs)] if len(runs) > 1 else parts


def _visible(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))
