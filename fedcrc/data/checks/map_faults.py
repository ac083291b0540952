"""Finds predictions that are no probabilities, unlike the calibrated ones, or not their masks'."""

from collections.abc import Callable, Collection, Iterator
from statistics import fmean, median

from fedcrc.core.case import ALL
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import FLOOR
from fedcrc.data.checks.census import Census, Fault, MapFacts, format_list_setting
from fedcrc.errors import listed

_WHITE = {"8-bit": 255, "16-bit": 65535}
_SCALES = {"8-bit": (100,), "16-bit": (100, 255, 1000, 4095, 10000)}  # what else 1 is saved as
_LIKE_LABELS = 1 / 16  # of white
_FEW = 3  # fewer cases than this can simply be missed, or faint
_CHANCE, _OPPOSITE = 0.05, -0.3  # correlations
_WHOLE = 0.95  # of the image
_FULL_BORDER = 0.7
_FLAT_TOP = 0.25
_MOST_TO_TYPE = 20  # cases
_WIDEST = 100  # millimetres, for a voxel


def map_faults(census: Census, calibrated: Kind | None, masks_known: bool) -> Iterator[Fault]:
    """The first fault of each model. New cases' maps are not held against their masks."""
    for model in range(len(census.inputs.models)):
        maps = _Maps(census, model)
        fault = None if census.inputs.hard else maps.other_values(calibrated or Kind())
        fault = fault or (maps.unlike(calibrated) if calibrated and calibrated.storages else None)
        fault = fault or (
            maps.hard_masks() if calibrated is None and not census.inputs.hard else None
        )
        if fault := fault or maps.other_units() or maps.other_origin(calibrated or Kind()):
            yield fault
        elif masks_known:
            yield from maps.misfits() if calibrated is None else maps.inverted_masks()


class _Maps:
    """One model's maps at a site, less the cases that somebody has reviewed."""

    def __init__(self, census: Census, model: int) -> None:
        self._census, self._all = census, census.maps(model)
        self._reviewed = seen = census.data.reviewed or ()
        self._maps = {n: m for n, m in self._all.items() if seen != ALL and n not in seen}
        self._title = f"predictions of {census.inputs.models[model]}"

    def other_values(self, calibrated: Kind) -> Fault | None:
        as_labels = "If they are hard masks, add data.values=labels."
        for storage, white in _WHITE.items():
            if cases := self._on_another_scale(storage, storage in calibrated.storages):
                top = round(white * max(self._maps[name].high for name in cases))
                return self._fault(
                    cases,
                    f"hold whole numbers up to {top}, where a probability of 1 would be {white}",
                    f"{as_labels} If they are percentages or on another scale, save them as "
                    "floats in [0, 1].",
                )
        if cases := self._those(_holds_labels):
            return self._fault(
                cases,
                "hold a few flat levels, as labels do",
                f"{as_labels} If not, save them as floats in [0, 1].",
            )
        if cases := self._those(lambda m: m.low == m.high >= FLOOR):
            found = "hold one value throughout, which is no model's answer to an image"
            return self._fault(cases, found, "Run the model on those cases again.")
        return None

    def hard_masks(self) -> Fault | None:
        """Throughout, and beside crisp masks, they are just what the model gives."""
        cases = self._those(lambda m: m.grading == "hard masks")
        if cases and any(m.grading == "probabilities" for m in self._all.values()):
            return self._fault(cases, "are hard masks, among probabilities", "Save all in one way.")
        if 2 * sum(self._census.cases[name].held.shaded for name in cases) > len(cases):
            found = "are hard masks, while the masks have shades, as if the two were swapped"
            return self._fault(cases, found, "Give the model's as predictions, the truth as masks.")
        return None

    def _on_another_scale(self, storage: str, as_calibrated: bool) -> list[str]:
        """A faint map shows that it is one only by the brighter ones beside it."""
        peaks = {n: m.high for n, m in self._all.items() if m.storage == storage and m.high}
        white, top = _WHITE[storage], max(peaks.values(), default=1)
        if top >= 0.5:
            full = [name for name, high in peaks.items() if round(white * high) in _SCALES[storage]]
            suspects = full if 20 * len(full) > len(peaks) else []
        else:
            near_scale = any(
                0.9 * scale <= round(white * top) <= scale for scale in _SCALES[storage]
            )
            only_faint = as_calibrated and len(peaks) < _FEW and top > _LIKE_LABELS
            suspects = [] if only_faint and not near_scale else list(peaks)
        return [name for name in suspects if name in self._maps]

    def unlike(self, calibrated: Kind) -> Fault | None:
        """A model that fails on a case can give a map like an image, so one alone shows little."""
        most = calibrated.most_unsure(len(self._all) < _FEW)
        cases = self._those(lambda m: m.unsure > most)
        if 2 * len(cases) <= len(self._all):
            cases = [name for name in cases if self._maps[name].storage not in calibrated.storages]
        usual = f"a calibrated map usually marks up to {calibrated.marked:.0%}"
        if cases:
            share = median(self._maps[name].unsure for name in cases)
            found = f"have middling values on {share:.0%} of the image, where {usual}"
            return self._fault(cases, found, "They may be the images: give the model's maps.")
        if cases := self._those(lambda m: m.covered > max(0.85, most)):
            return self._fault(
                cases,
                f"mark nearly all of the image, where {usual}",
                "They may be inverted, or the background's channel: save them as those were.",
            )
        if calibrated.clear_border and (cases := self._those(lambda m: m.border > _FULL_BORDER)):
            return self._fault(
                cases,
                "mark most of the image's border, which the calibration maps leave unmarked",
                "They may be inverted, or the background's channel: save them as those were.",
            )
        if calibrated.saturated and (cases := self._those(lambda m: m.plateau > _FLAT_TOP)):
            peak = max(self._maps[name].high for name in cases)
            return self._fault(
                cases,
                f"saturate at up to {peak:.2g}, while the calibration maps saturate near 1",
                "They may be rescaled: save probabilities in [0, 1].",
            )
        return None

    def other_units(self) -> Fault | None:
        widest = {name: max(self._census.cases[name].spacing or [0]) for name in self._maps}
        if not (cases := [name for name, step in widest.items() if step > _WIDEST]):
            return None
        found = f"have voxels of up to {max(widest.values()):g} mm"
        return self._fault(cases, found, "Mend the unit of length in their headers.", "files")

    def other_origin(self, calibrated: Kind) -> Fault | None:
        cases = self._those(lambda m: m.origin not in ("", *calibrated.origins))
        if not (cases and calibrated.origins):
            return None
        origins = listed(dict.fromkeys(self._maps[name].held.origin for name in cases))
        return self._fault(
            cases,
            f"({origins}) are of another maker, version or kind than those that were calibrated",
            "Give the calibrated model's, and say which they are with data.prediction=TEXT.",
        )

    def _inverted_masks(self) -> list[str]:
        shares = {name: self._census.cases[name].share for name in self._maps}
        return [
            name
            for name, own in self._maps.items()
            if shares[name] > _WHOLE or (shares[name] > 0.5 and _opposite(own))
        ]

    def inverted_masks(self) -> Iterator[Fault]:
        if cases := self._inverted_masks():
            yield self._fault(
                cases,
                "look inverted, or fill the image",
                "Save the structure white on black; where 0 marks it in every mask, add "
                "'data.labels=[0]'.",
                "masks",
            )

    def misfits(self) -> Iterator[Fault]:
        """Each case gets one cause. Mere chance is what is left where no case shows one."""
        shares = {name: facts.share for name, facts in self._census.cases.items()}
        fitted = {name: own for name, own in self._maps.items() if own.fit is not None}
        fits, best = [m.fit or 0 for m in fitted.values()], [m.turned or 0 for m in fitted.values()]
        # A real miss can fit a mirrored mask by chance, but hardly as well as most cases fit.
        good = min(max(0.9 * median(best or [0]), 0.55), 0.7)
        masks, maps, turned = self._inverted_masks(), [], []
        for name, own in self._maps.items():
            if name in masks:
                continue
            if own.covered > _WHOLE > 1.2 * shares[name] or (own.covered > 0.5 and _opposite(own)):
                maps.append(name)
            elif (own.turned or 0) > max(good, (own.fit or 0) + 0.4):
                turned.append(name)
        channel = self._channel_words()
        unchanged = self._those(lambda m: m.held.dicom and m.dice == 1)
        if 2 * len(unchanged) > len(self._all):
            remedy = "An outline that was accepted unchanged hides its misses: give a checked one."
            yield self._fault(unchanged, "equal the truth in every voxel", remedy)
        yield from self.inverted_masks()
        if maps:
            remedy = (
                "Save the structure's probability: not the background's, and after one sigmoid."
            )
            yield self._fault(maps, "look inverted, or fill the image", f"{remedy}{channel}")
        if len(fits) >= _FEW and median(best) > max(median(fits) + 0.25, 0.5) and not masks + maps:
            turned = [n for n, m in fitted.items() if (m.turned or 0) > (m.fit or 0) + 0.1]
            turned = list(self._maps) if len(turned) > 0.8 * len(fitted) else turned
        by_chance = len(fits) >= _FEW and fmean(fits) < _CHANCE and 2 * len(turned) < len(fits)
        if turned and not by_chance:
            found = "fit their masks far better when flipped or transposed"
            remedy = "Save both in one orientation, and check that they are of the same case."
            yield self._fault(turned, found, f"{remedy}{channel}")
        elif by_chance and not masks + maps:
            yield self._fault(
                self._maps,
                f"are no better than chance (correlation with the masks {fmean(fits):.2f})",
                f"Check that they are of these cases, and of the masks' structure.{channel}",
            )
        elif len(self._maps) >= _FEW and all(m.high < FLOOR for m in self._all.values()):
            yield self._fault(self._maps, "are all blank", f"Check the model's output.{channel}")

    def _channel_words(self) -> str:
        if not (channels := self._census.inputs.channels):
            return ""
        return f" Is data.channels={list(channels)} the wrong channel? They count from 0."

    def _those(self, odd: Callable[[MapFacts], bool]) -> list[str]:
        return [name for name, own in self._maps.items() if odd(own)]

    def _fault(self, cases: Collection[str], found: str, remedy: str, title: str = "") -> Fault:
        place, title = self._census.place, title or self._title
        spared = self._all.keys() - set(cases)
        if len(cases) > 1 and not any(self._all[name].high for name in spared):  # but blank ones
            text = f"The {title} at {place} {found}. {remedy}"
            going_on, kind = "data.reviewed=all", (title, remedy)
        else:
            text = (
                f"In {len(cases)} of {len(self._all)} cases at {place}, the {title} {found}: "
                f"{listed(cases, 100)}. {remedy}"
            )
            reviewed = format_list_setting("data.reviewed", (*self._reviewed, *cases))
            few = len(cases) <= _MOST_TO_TYPE
            going_on = reviewed if few else "data.reviewed=all"
            kind = (title, text)
        return Fault(place, f"{text} If you have looked and they are right, add {going_on}.", kind)


def _opposite(own: MapFacts) -> bool:
    return own.fit is not None and own.fit < _OPPOSITE


def _holds_labels(own: MapFacts) -> bool:
    """Labels 1 to 4 look like a map's faintest noise, except that they lie on the structure."""
    faintest = own.storage != "float" and own.high * _WHITE[own.storage] < 4.5
    return own.like_labels or (faintest and (own.fit or 0) > 0.5)
