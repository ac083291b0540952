"""Writes docs/api.md from the docstrings of the exported names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import fedcrc
from analysis.tables import ROOT

PAGE = ROOT / "docs/api.md"
_METHODS = {
    "Site": ("add",),
    "Calibration": ("predict", "to_frame", "save"),
    "MultiCalibration": ("predict", "save"),
    "Result": ("to_frame", "save"),
    "RiskStrategy": ("bounds", "choose", "summarise", "start"),
}
_RETURNED = (
    "Calibration",
    "MultiCalibration",
    "Counts",
    "Findings",
    "Outline",
    "Result",
    "Summaries",
    "FedcrcError",
)
_OPENING = """\
# API reference

Made from the docstrings by `python -m analysis.reference`; the tests run every example. The
examples assume `import fedcrc`, `import numpy as np` and `from pathlib import Path`, and their
cases are synthetic. [Python](python.md) is the guide.
"""


def exported() -> Iterator[tuple[str, Any]]:
    for name in dir(fedcrc):
        if inspect.ismodule(value := getattr(fedcrc, name)):
            yield from ((f"fedcrc.{name}.{own}", getattr(value, own)) for own in value.__all__)
        else:
            yield f"fedcrc.{name}", value


def _signature(name: str, value: Any) -> str:
    """Without the types, which the text gives in words."""

    def shown(one: inspect.Parameter) -> inspect.Parameter:
        made = is_dataclass(value) and repr(one.default) == "<factory>"
        return one.replace(annotation=one.empty, default=... if made else one.default)

    kept = [shown(p) for p in inspect.signature(value).parameters.values() if p.name != "self"]
    text = f"{name}{inspect.Signature(kept)}".replace("Ellipsis", "...")
    return f"```text\n{textwrap.fill(text, 96, subsequent_indent='    ')}\n```\n"


def _markdown(value: Any) -> str:
    text, *sections = re.split(r"^(\w+):\n", inspect.getdoc(value) or "", flags=re.M)
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif title in ("Args", "Attributes") and ": " in body:
            items = re.findall(r"^(\S[^:]*): (.*(?:\n .*)*)", body, re.M)
            parts.append("\n".join(f"- `{key}`: {' '.join(said.split())}" for key, said in items))
        else:
            parts.append(f"**{title}:** {' '.join(body.split())}")
    return "\n\n".join(parts) + "\n"


def page() -> str:
    names = sorted(exported(), key=lambda item: (item[0].count("."), inspect.isclass(item[1])))
    links = " · ".join(f"[{n.partition('.')[2]}](#{n.replace('.', '').lower()})" for n, _ in names)
    parts = [_OPENING, f"{links}\n"]
    for name, value in names:
        short = name.rpartition(".")[2]
        signature = [] if short in _RETURNED else [_signature(name, value)]
        parts += [f"## {name}\n", *signature, _markdown(value)]
        for method in _METHODS.get(short, ()):
            own = getattr(value, method)
            parts += [f"### {short}.{method}\n", _signature(method, own), _markdown(own)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
