"""Holds the labels that a site's files have against those that the settings name."""

from collections.abc import Iterable, Mapping

from fedcrc.core.case import ALL, Held, Labels
from fedcrc.core.kinds import Kind
from fedcrc.data.checks.census import Census, Fault, format_list_setting, in_order
from fedcrc.data.masks import label_key
from fedcrc.data.settings import REGIONS
from fedcrc.errors import listed

_WHITE = {"1", "255"}  # the two ways to write a mask's one label
_MOST_FILES = 0.8


def site_labels(census: Census) -> set[str]:
    """The numbers that stand for the structure here without being listed, with white as 1."""
    held = census.masks.values() if census.inputs.labels is None else ()
    return _numbers(label for own in held for label in own.labels if not own.segments)


def _numbers(labels: Iterable[str]) -> set[str]:
    return {"1" if label in _WHITE else label for label in labels if label.isdecimal()}


def label_faults(census: Census, calibrated: Kind | None) -> list[Fault]:
    """Of the masks, and of any hard predictions. `calibrated` is given for new cases."""
    inputs, known = census.inputs, calibrated or Kind()
    names = f"structures.{inputs.structure}.labels" if inputs.aliased else "data.labels"
    masks = _Files(census, "masks", names, census.masks)
    faults = [masks.fault(inputs.labels, known.mask_background)]
    # A calibration without a census has drawn such predictions before, and goes on doing so.
    checked = inputs.hard and (calibrated is None or calibrated.storages)
    for i, model in enumerate(() if faults[0] else inputs.models):
        held = {name: facts.held for name, facts in census.maps(i).items()}
        chosen = inputs.prediction_labels or inputs.predicted or inputs.labels
        what = f"predictions of {model}"
        if any(own.dicom for own in held.values()):
            setting = names.replace("labels", "prediction_labels")
            faults.append(_Files(census, what, setting, held).missing(chosen))
        elif checked:
            setting = "data.prediction_labels" if inputs.prediction_labels else "data.channels"
            predictions = _Files(census, what, setting, held)
            faults.append(predictions.fault(chosen, known.predicted_background))
    return [fault for fault in faults if fault]


class _Files:
    """A site's masks, or one model's hard predictions."""

    def __init__(self, census: Census, what: str, setting: str, held: Mapping[str, Held]) -> None:
        self._census, self._what, self._setting, self._held = census, what, setting, held
        self._labels = {name: set(map(label_key, own.labels)) for name, own in held.items()}
        self._found = set().union(*self._labels.values())

    def fault(self, chosen: Labels, known: Iterable[str]) -> Fault | None:
        if chosen == ALL:
            return None
        if chosen is None:
            return self._several() or self._another(set(known))
        wanted, data = set(map(label_key, chosen)), self._census.data
        of_brats = REGIONS["whole_tumour"][0] if data.region else ()
        explained = {*wanted, *known, *of_brats, *map(label_key, data.background or ())}
        dicom = any(own.dicom for own in self._held.values())
        if data.focus.name or dicom:
            explained |= {*map(label_key, data.focus.other_labels), *self._census.titles}
            explained |= set(map(label_key, self._census.inputs.prediction_labels or ()))
            beside = (
                own for n, own in self._labels.items() if self._held[n].segments and own & wanted
            )
            explained = explained.union(*beside)  # so no other spelling of its name
        others = set() if data.background == ALL else self._found - explained
        return (
            self._meanings(wanted)
            or self._unnamed(wanted, others)
            or (None if dicom else self._replaced(wanted, others))
            or self._unknown(others)
        )

    def missing(self, chosen: Labels) -> Fault | None:
        """Of predictions in DICOM. A model may omit what it did not find, or not have run."""
        if chosen is None:
            return self._several()
        seen = self._census.data.reviewed or ()
        truths = self._census.masks
        cases = [n for n, own in self._held.items() if own.undrawn and not truths[n].undrawn]
        if seen == ALL or not (cases := [name for name in cases if name not in seen]):
            return self._meanings(set(map(label_key, chosen)))
        instead = in_order({name for case in cases for name in self._held[case].segments if name})
        return self._fault(
            f"have no structure {' or '.join(chosen)} in {listed(cases, 10)}, "
            f"which hold {listed(instead) or 'none'}",
            f"If it has another name there, list that in {self._setting}. If the model ran and "
            f"found nothing, add {format_list_setting('data.reviewed', cases[:100])}",
            ("missing", tuple(cases)),
        )

    def _fault(self, found: str, remedy: str, kind: object) -> Fault:
        place = self._census.place
        return Fault(place, f"The {self._what} at {place} {found}. {remedy}.", (self._what, kind))

    def _several(self) -> Fault | None:
        if len(self._found) < 2 or (self._found == _WHITE and _WHITE not in self._labels.values()):
            return None
        labels = listed(self._census.label_words(self._held.values()))
        noun = "colours" if any(label.startswith("#") for label in self._found) else "labels"
        return self._fault(
            f"hold several {noun}: {labels}",
            f"List the structure's, as '{self._setting}=[...]'; or, if all of them count, add "
            "data.labels=all",
            frozenset(self._found),
        )

    def _another(self, known: set[str]) -> Fault | None:
        then, now = _numbers(known), _numbers(self._found)
        if not then or now <= then:
            return None
        return self._fault(
            f"hold label {listed(now)}, and those that were calibrated on held {listed(then)}",
            "If it is the same structure, number it as they do",
            "another",
        )

    def _meanings(self, wanted: set[str]) -> Fault | None:
        """A palette's index or a segment's number is only its place in one file."""
        first: dict[str, tuple[str, str]] = {}
        for name, held in self._held.items():
            for label, meaning in zip(held.labels, held.meanings, strict=False):
                usual, other = first.setdefault(label, (meaning, name))
                if label_key(usual) != label_key(meaning) and label in wanted:
                    return self._fault(
                        f"are numbered differently: {label} is {usual} in {other} and {meaning} "
                        f"in {name}",
                        f"List its {'colours' if usual.startswith('#') else 'names'} in "
                        "data.labels, and no numbers",
                        "meanings",
                    )
        return None

    def _unnamed(self, wanted: set[str], others: set[str]) -> Fault | None:
        """A segment is named anew in each file, so each file has to have the name."""
        cases = [
            name
            for name, held in self._held.items()
            if held.segments
            and (held.undrawn or not wanted & set(map(label_key, held.segments)))
            and others & self._labels[name]
        ]
        if not cases:
            return None
        instead = in_order(
            {
                label
                for name in cases
                for label in self._held[name].labels
                if label_key(label) in others
            }
        )
        return self._fault(
            f"have no segment {listed(in_order(wanted))} in {listed(cases, 10)}, which hold "
            f"{listed(instead)}",
            self._either(instead),
            tuple(cases),
        )

    def _replaced(self, wanted: set[str], others: set[str]) -> Fault | None:
        """A label that the site lacks, or that another takes the place of in some of its files."""
        if others and (lacking := in_order(wanted - self._found)):
            return self._fault(
                f"never hold label {listed(lacking)}, but hold label {listed(in_order(others))}, "
                "which is not listed",
                self._either(in_order(others)),
                (tuple(lacking), frozenset(others)),
            )
        numbered = {n: own for n, own in self._labels.items() if own and not self._held[n].segments}
        for other in in_order(others & set().union(*numbered.values())):
            cases = [name for name, own in numbered.items() if other in own]
            rest = [own for own in numbered.values() if other not in own]
            for label in in_order(wanted.difference(*(numbered[name] for name in cases))):
                usual = sum(label in own for own in rest) >= _MOST_FILES * len(rest)
                if usual and (len(cases) > 1 or {label, other} == _WHITE):
                    return self._fault(
                        f"hold label {other} in place of label {label} in {listed(cases, 10)}",
                        self._either([other]),
                        (label, other),
                    )
        return None

    def _unknown(self, others: set[str]) -> Fault | None:
        """A region knows every label of BraTS, so with one alone no other may occur."""
        if not (others and self._census.data.region) or self._census.data.labels:
            return None
        return self._fault(
            f"hold label {listed(in_order(others))}, and data.region knows only BraTS's 1, 2 and 4",
            self._either(in_order(others)),
            frozenset(others),
        )

    def _either(self, others: list[str]) -> str:
        brats = " (in BraTS from 2023 on, 4 is 3)" if "3" in others else ""
        background = [*(self._census.data.background or ()), *others]
        known = (
            format_list_setting("data.background", background)
            if len(others) < 9
            else "data.background=all"
        )
        return f"If that counts{brats}, list it in {self._setting}. If not, add {known}"
