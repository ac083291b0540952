"""python -m analysis.outline: the README's picture, of a synthetic case."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

import fedcrc
from analysis.tables import ROOT
from fedcrc.data.phantoms import phantoms
from fedcrc.report import style

SPACING = (1, 1, 1)


@style.styled()
def main() -> None:
    cases = [
        replace(case, maps=(gaussian_filter(case.maps[0], 1.5),))  # its speckle would distract
        for case in phantoms((0,), 101, (128, 128, 128), 1, ("a",))
    ]
    site = fedcrc.Site("synthetic")
    for case in cases[:80]:
        site.add(case.maps[0], case.mask, SPACING)
    calibration = fedcrc.calibrate([site], alpha=0.1)
    new = sorted(cases[80:], key=lambda case: np.mean(case.maps[0][case.mask] >= 0.5))
    (values,), truth = new[len(new) // 2].maps, new[len(new) // 2].mask  # the median case
    outlines = {
        "The model's outline": (values >= 0.5, style.ORANGE),
        "fedcrc's outline, for α = 10%": (
            calibration.predict(values, None, SPACING).mask,
            style.BLUE,
        ),
    }
    true = {"marker": "s", "markersize": 8, "linestyle": "", "color": "#b8bec4"}
    room = {"left": 0.1, "right": 0.1, "below": 0.2, "gap": 0.2}
    figure, axes = style.new_figure(2, width=5.6, legend=[("the true tumour", true)], **room)
    index = truth.sum(axis=(1, 2)).argmax()
    row, column = np.argwhere(truth[index]).mean(axis=0)
    for panel, (title, (mask, colour)) in zip(axes, outlines.items(), strict=True):
        panel.contourf(truth[index], [0.5, 1], colors=true["color"])
        panel.contour(mask[index], [0.5], colors=colour, linewidths=1.6)
        panel.set(xlim=(column - 44, column + 44), ylim=(row - 34, row + 34), aspect=1)
        panel.set_title(f"{title}: {1 - mask[truth].mean():.0%} missed", loc="center")
        panel.set_axis_off()
    style.stamp(figure, "A slice of a synthetic case. The figures are of its whole volume.")
    style.save(figure, ROOT / "docs/figures/outline.svg")


if __name__ == "__main__":
    main()
