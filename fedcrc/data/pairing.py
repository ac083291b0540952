"""Gathers the files that each model needs for each case, and finds the cases for `apply`."""

from collections.abc import Collection, Mapping
from pathlib import Path

from fedcrc.core.case import Inputs
from fedcrc.data import formats
from fedcrc.data.beside import require_numbering, with_versions
from fedcrc.data.case import Case
from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.formats import ENDINGS
from fedcrc.data.layouts.brats import subject_files
from fedcrc.data.masks import label_key
from fedcrc.data.models.network import Network
from fedcrc.data.names import (
    Named,
    by_case,
    cases_in,
    folders_in,
    holding_only,
    holds_structures,
    named_in,
    of_modality,
)
from fedcrc.data.own_files import of_structure
from fedcrc.data.predictions import Source
from fedcrc.data.settings import Files, Focus
from fedcrc.data.structures import file_names
from fedcrc.errors import FedcrcError, complain, gathering, listed

_WITHIN = "mask to stay within"


class Pairing:
    """`parts` has each kind of file that a case needs, by its title as in "3 cases have no ..."."""

    def __init__(
        self,
        inputs: Inputs,
        networks: Mapping[str, Network],
        maps: Mapping[str, Named],
        images: Named,
        focus: Focus,
        case_filter: CaseFilter,
    ) -> None:
        self._case_filter = case_filter
        self.own: dict[Path, str] = {}  # files that hold the structure alone, and their cases
        self.cases: set[str] = set()
        self.parts: dict[str, dict[str, Path | None]] = {}  # by case; None for several candidates
        self._models = []
        for model in inputs.models:
            if (network := networks.get(model)) is None:
                found = of_structure(maps.get(model, []), focus, inputs.prediction_file_labels)
                self.own |= found.own
                self.cases |= case_filter.filter_names(found.absent)
                wanted = {f"prediction from {model}": _predictions_among(found.files, inputs.hard)}
            elif network.modalities:
                wanted = {f"{m} image": of_modality(images, m) for m in network.modalities}
            else:
                wanted = {"image": images}
            for title, files in wanted.items():
                self.parts[title] = by_case(case_filter.filter_files(files))
            self._models.append((list(wanted), network))
        self.cases = self.cases.union(*self.parts.values())

    def confine(self, masks: Named) -> None:
        """Each case then needs one of these. Those of other cases do no harm."""
        self.parts[_WITHIN] = by_case(self._case_filter.filter_files(masks))

    def within(self, case: str) -> Path | None:
        return self.parts.get(_WITHIN, {}).get(case)

    def sources(self, case: str) -> tuple[Source, ...] | None:
        """One per model, or None if a file is wanting."""
        paths = {title: path for title, files in self.parts.items() if (path := files.get(case))}
        if len(paths) < len(self.parts):
            return None
        each = ((tuple(paths[title] for title in titles), net) for titles, net in self._models)
        return tuple(Source(files, network, own=files[0] in self.own) for files, network in each)

    def gaps(self, cases: set[str]) -> dict[str, list[str]]:
        """The cases that lack each kind of file."""
        return {t: sorted(lack) for t, files in self.parts.items() if (lack := cases - set(files))}


@gathering()
def find_new_cases(
    input: Path, inputs: Inputs, data: Files, case_filter: CaseFilter | None = None
) -> list[Case]:
    """The cases in a file, a folder of files, or a folder with a subfolder for each model."""
    input = input.expanduser().absolute()
    if not input.exists():
        raise FedcrcError(f"input={input} does not exist. Give a file or a folder of predictions.")
    saved = [model for model in inputs.models if model not in data.networks]
    maps = {model: _maps(input, model, inputs, data.focus.file_names) for model in saved}
    images = _images(input) if len(saved) < len(inputs.models) else []
    inputs = with_versions(inputs, maps, data.model_version)
    require_numbering(inputs, maps)
    _refuse_other_structure(input, inputs, data.focus)
    case_filter = case_filter or CaseFilter(data.exclude)
    pairing = Pairing(inputs, data.networks, maps, images, data.focus, case_filter)
    pairing = confined(pairing, inputs, data)
    if not pairing.cases:
        held = holding_only(cases_in(input)[1] if input.is_dir() else [])
        raise FedcrcError(
            f"{input} holds no {next(iter(pairing.parts))}{held}. fedcrc reads {listed(ENDINGS)}."
        )
    for title, lacking in pairing.gaps(pairing.cases).items():
        complain(
            f"{input} has no {title} for {len(lacking)} case(s): {listed(lacking, most=100)}. "
            "Add the files, or list those cases in data.exclude."
        )
    found = ((key, sources) for key in sorted(pairing.cases) if (sources := pairing.sources(key)))
    return [
        Case(
            pairing.own.get(own[0].paths[0]) or _name(own[0]),
            own,
            inputs,
            within=pairing.within(key),
        )
        for key, own in found
    ]


def confined(pairing: Pairing, inputs: Inputs, data: Files) -> Pairing:
    """Of new cases, whose body or organ masks lie in a folder of their own."""
    if inputs.within and not Path(str(data.within)).expanduser().exists():
        raise FedcrcError(f"data.within={data.within} does not exist. Here it is a folder's path.")
    if inputs.within:
        pairing.confine(_bodies(data.place("within"), pairing.cases))
    return pairing


def _refuse_other_structure(input: Path, inputs: Inputs, focus: Focus) -> None:
    others = set(focus.file_names).difference(
        file_names(focus.name, inputs.labels), file_names(focus.name, inputs.prediction_labels)
    )
    for name in [formats.stem_of(input), *([input.parent.name] if input.is_file() else [])]:
        if label_key(name) in others:
            raise FedcrcError(
                f"{input} looks like the predictions of {name}. To outline that alone, add "
                f"structure={name}; for all, give the folder above."
            )


def _bodies(place: Path, cases: set[str]) -> Named:
    """One file goes with one case, whatever it is called."""
    if place.is_dir():
        return cases_in(place)[0]
    return [(min(cases), place)] if len(cases) == 1 else _files_at(place)


def _name(source: Source) -> str:
    path = source.paths[0]
    if source.network and source.network.modalities:
        return of_modality([(formats.stem_of(path), path)], source.network.modalities[0])[0][0]
    return formats.stem_of(path)


def _files_at(input: Path) -> Named:
    if input.is_dir():
        return named_in(input)
    if not formats.ending_of(input):
        raise FedcrcError(f"{input} is not a format that fedcrc reads: {listed(formats.ENDINGS)}.")
    return [(formats.stem_of(input), input)]


def _maps(input: Path, model: str, inputs: Inputs, structures: Collection[str]) -> Named:
    def maps_in(folder: Path) -> Named:
        if label_key(folder.name) in structures and folder.name not in inputs.models:
            return [(folder.name, folder)]
        one_case = holds_structures(folder, structures)
        return [(input.name, folder)] if one_case else cases_in(folder, structures)[0]

    if len(inputs.models) == 1 and (files := _files_at(input)):
        return maps_in(input) if input.is_dir() else files
    # The name comes from a calibration file, so it is matched and never used as a path.
    inside = {folder.name: folder for folder in folders_in(input)} if input.is_dir() else {}
    if model in inside:
        return maps_in(inside[model])
    if len(inputs.models) == 1:
        return maps_in(input)
    raise FedcrcError(
        f"The calibration is for the models {listed(inputs.models)}, but {input} has no folder "
        f"called {model}. Give a folder with a subfolder for each."
    )


def _images(input: Path) -> Named:
    if (input / "images").is_dir():
        return named_in(input / "images")
    return _files_at(input) or [f for files in subject_files(input).values() for f in files]


def _predictions_among(files: Named, hard: bool) -> Named:
    """Of nnU-Net's two files for a case, keep the hard mask or the probabilities."""
    pairs = [(path, other) for _, path in files if (other := formats.companion_of(path))]
    spare = {archive if hard else mask for archive, mask in pairs}
    return [(stem, path) for stem, path in files if path not in spare]
