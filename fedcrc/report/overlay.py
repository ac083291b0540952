"""One case's outline against its true mask. It shows a patient, so it is drawn only at the site."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fedcrc.core.case import Map, Mask, Spacing
from fedcrc.data.case import Case
from fedcrc.federation.calibration import Calibration, level_words
from fedcrc.federation.drawing import drawn
from fedcrc.report import labels, style, words

MISSED, EXTRA = style.ORANGE, style.BLUE
_THICK = 1.5  # slices this much further apart than pixels are the plane that was acquired


@dataclass(frozen=True, eq=False)
class View:
    """A 2-D cut through a case, with rows from the top."""

    ground: NDArray[np.floating[Any]]  # within [0, 1]; grey, or with RGB last
    truth: Mask
    outline: Mask
    aspect: float  # a pixel's height over its width
    place: str


def telling_slice(truth: Mask, outline: Mask, spacing: Spacing) -> tuple[int, int]:
    """The axis and index of the slice with the most missed; then the most extra; then truth."""
    steps = spacing or (1.0, 1.0, 1.0)
    axes = [axis for axis in range(3) if steps[axis] * _THICK > max(steps)]
    parts = (truth & ~outline, outline & ~truth, truth)
    best = []
    for axis in axes:
        across = tuple(other for other in range(3) if other != axis)
        areas = np.array([np.count_nonzero(part, across) for part in parts]) / steps[axis]
        index = int(np.lexsort(areas[::-1])[-1])
        best.append((*areas[:, index], axis, index))
    *_, axis, index = max(best)
    return axis, index


def view(
    truth: Mask, outline: Mask, spacing: Spacing, picture: NDArray[Any] | None, fallback: Map
) -> View:
    """On the `picture`, or without one on the `fallback` probabilities."""
    arrays, place = [fallback if picture is None else picture, truth, outline], ""
    steps = list(spacing or (1.0,) * truth.ndim)
    if truth.ndim == 3:
        axis, index = telling_slice(truth, outline, spacing)
        arrays = [np.take(array, index, axis) for array in arrays]
        place = f", slice {index} of axis {axis} (from 0)"
        del steps[axis]
    if truth.ndim == 3 and spacing:  # scanners' formats count x first, and y upward
        arrays, steps = [np.rot90(array) for array in arrays], steps[::-1]
    ground = np.nan_to_num(arrays[0].astype(np.float32), posinf=0, neginf=0)
    if picture is None:
        low, high = 0, np.iinfo(fallback.dtype).max if fallback.dtype.kind == "u" else 1
    else:
        low, high = np.percentile(ground, (0.5, 99.5))
    ground = np.clip((ground - low) / ((high - low) or 1), 0, 1)
    return View(ground, arrays[1], arrays[2], steps[0] / steps[1], place)


def overlay_figure(name: str, seen: View, ground: str, fnr: float, stretch: float) -> Figure:
    """The bare `ground` on the left, so that no colour hides it, and the errors on the right."""
    patch = {"marker": "s", "markersize": 8, "linestyle": ""}
    legend = [
        ("missed", {**patch, "color": MISSED}),
        ("extra", {**patch, "color": EXTRA}),
        ("edge of the true mask", {**patch, "markerfacecolor": "white", "color": style.INK}),
    ]
    tall = seen.aspect * seen.truth.shape[0] / seen.truth.shape[1]
    figure, axes = style.new_figure(
        2, height=np.clip(3.35 * tall, 1, 5), left=0.1, right=0.1, gap=0.1, legend=legend
    )
    tint = np.zeros((*seen.truth.shape, 4), np.float32)
    tint[seen.truth & ~seen.outline] = to_rgba(MISSED, 0.75)
    tint[seen.outline & ~seen.truth] = to_rgba(EXTRA, 0.65)
    # Colours mean errors alone on the right, so the image is grey there.
    grey = seen.ground.mean(axis=-1) if seen.ground.ndim == 3 else seen.ground
    for panel, values, title in zip(axes, (seen.ground, grey), (ground, "Errors"), strict=True):
        panel.imshow(values, cmap="gray", vmin=0, vmax=1, aspect=seen.aspect)
        panel.set_title(title)
        panel.set_axis_off()
    axes[1].imshow(tint, aspect=seen.aspect)
    for colour, width in ((style.INK, 1.3), ("white", 0.6)):  # shows on any ground
        axes[1].plot(*_edges(seen.truth), color=colour, linewidth=width, scalex=False, scaley=False)
    text = f"{labels.shortened(name, 2.2)}{seen.place}. Whole case: {words.percent(fnr)} missed"
    figure.text(0.015, 0.13 / figure.get_figheight(), f"{text}, size {words.times(stretch)}.")
    return figure


def _edges(mask: Mask) -> NDArray[np.float64]:
    """The x and y of the pixels' borders around the mask, with NaN between the pieces."""
    pieces = []
    for axis, along in ((0, (1, 0)), (1, (0, 1))):
        starts = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False))[:, ::-1] - 0.5
        pieces.append(np.stack([starts, starts + along, starts * np.nan], axis=1))
    return np.concatenate(pieces).reshape(-1, 2).T


@style.styled()
def save_overlay(
    case: Case, calibration: Calibration, path: Path, fnr: float, stretch: float
) -> bool:
    """For a calibration of one site. Returns whether the case's image could be shown."""
    ((name, site),), voxels, picture = calibration.sites.items(), case.load(), case.picture()
    assert voxels.mask is not None
    outline = drawn(calibration, site, voxels)
    if picture is not None and picture.shape[: outline.ndim] != outline.shape:
        picture = None
    model = int(np.sum(site.trajectory.members, axis=0).argmax())  # the one that counts most
    seen = view(voxels.mask, outline, voxels.spacing, picture, voxels.maps[model])
    prediction = f"Prediction of {labels.shortened(case.inputs.models[model])}"
    ground = prediction if picture is None else "Image"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the file's name has it
        figure = overlay_figure(case.name, seen, ground, fnr, stretch)
        style.stamp(figure, f"{labels.shortened(name)}: {level_words(calibration, site)}")
        style.save(figure, path)
    return picture is not None
