"""A case: its predictions or images, and its mask if it has one, as files or as arrays."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.case import Held, Inputs, Labels, Mask, Spacing, Voxels
from fedcrc.core.kinds import Length
from fedcrc.data import formats
from fedcrc.data.dicom.series import Series
from fedcrc.data.formats.arrays import write_npy
from fedcrc.data.formats.colours import plain_colours
from fedcrc.data.formats.stored import Known, Stored, Writer, once, outline_note
from fedcrc.data.geometry import (
    Crop,
    Volume,
    lined_up,
    solid,
    three_axes,
    unstacked,
    unstacked_spacing,
)
from fedcrc.data.maps import FEW, channels_last, holds_classes
from fedcrc.data.masks import is_number, label_key, mask_of
from fedcrc.data.predictions import Source, decoded, predicted
from fedcrc.errors import FedcrcError, listed, reading_files
from fedcrc.storage import digest, file_digest
from fedcrc.validation import parse

_Steps: Any = Annotated[tuple[Length, ...], Field(min_length=2, max_length=3)]
_FLOATS = (".float16", ".float32", ".float64")


@dataclass(frozen=True)
class Arrays:
    """One case, as Python's users give it."""

    probabilities: Any
    mask: Any = None
    spacing: Any = None
    within: Any = None
    own_maps: bool = False
    own_mask: bool = False

    def of(self, structure: str, every: Collection[str]) -> Arrays:
        """Either may be a dict by structure."""
        maps, mask = self.probabilities, self.mask
        own_maps = isinstance(maps, Mapping) and not maps.keys().isdisjoint(every)
        own_mask = isinstance(mask, Mapping)
        for argument, given, own in (("probabilities", maps, own_maps), ("mask", mask, own_mask)):
            if own and structure not in given:
                raise FedcrcError(f"{argument} is a dict, and has no structure {structure!r}.")
        maps, mask = maps[structure] if own_maps else maps, mask[structure] if own_mask else mask
        return replace(self, probabilities=maps, mask=mask, own_maps=own_maps, own_mask=own_mask)


@dataclass(frozen=True)
class Case:
    """A light, picklable reference. `str(case)` names it in messages."""

    name: str
    sources: tuple[Source, ...]  # one per model; none once its arrays have been let go
    inputs: Inputs
    mask: Path | Stored | None = None
    region: bool = False  # the channels are a named region's, not the user's own choice
    patient: str | None = None
    image: Path | None = None
    ignored: int | None = None  # the label that its data set says to ignore
    spacing: Spacing = None  # of arrays, which have no header
    own_mask: bool = False  # that file holds this structure alone
    within: Path | Stored | None = None  # the body or organ

    @classmethod
    def of_arrays(cls, name: str, given: Arrays, inputs: Inputs, shared: Known) -> Case:
        def stored(argument: str, values: Any) -> Stored:
            key = argument, id(values), bool(inputs.channels)
            return once(shared, key, lambda: _stored(argument, values, inputs))

        maps = {"probabilities": given.probabilities}
        if isinstance(by_model := given.probabilities, Mapping) or len(inputs.models) > 1:
            if not isinstance(by_model, Mapping) or set(by_model) != set(inputs.models):
                raise FedcrcError(f"probabilities must be a dict with the keys {inputs.models}.")
            maps = {f"probabilities[{m!r}]": by_model[m] for m in inputs.models}
        spacing = given.spacing
        return cls(
            name,
            tuple(Source((Path(k),), None, stored(k, v), given.own_maps) for k, v in maps.items()),
            inputs,
            None if given.mask is None else stored("mask", given.mask),
            spacing=None
            if spacing is None
            else parse(_Steps, [*as_array(spacing).flat], "spacing"),
            own_mask=given.own_mask,
            within=stored("within", given.within) if inputs.within else None,
        )

    def __str__(self) -> str:
        return str(next(iter(self.files()), f"case {self.name}"))

    @property
    def series(self) -> tuple[Series, ...]:
        return self.sources[0].series if self.sources else ()

    def files(self) -> tuple[Path, ...]:
        """Every file that `load` reads."""
        maps = (path for source in self.sources for path in source.files())
        return tuple(file for file in (self.mask, *maps, self.within) if isinstance(file, Path))

    def key(self, digest_of: Callable[[Path], str] = file_digest) -> str:
        """A digest of all that decides the voxels, found without decoding an image."""
        with reading_files():
            # The ending counts: it chooses the reader.
            files = [(formats.ending_of(p).lower(), digest_of(p)) for p in self.files()]
        i, shares = self.inputs, [(len(source.files()), source.own) for source in self.sources]
        maps = shares, i.fingerprints, i.values, i.activation, i.channels, i.prediction_labels
        masks = i.listed, self.ignored, self.own_mask, bool(i.structure), i.within, i.within_labels
        return digest(files, maps, masks, [one.key for one in self.series])

    @property
    def checks(self) -> list[str]:
        """The settings' further grounds to refuse it. They change none of its voxels."""
        grounds = {"region": self.region, "short axis": not self.inputs.slices}
        return [name for name, applies in grounds.items() if applies]

    def load(self, shared: Known | None = None) -> Voxels:
        """Read and check the case, or raise `FedcrcError`. Safe to call from many threads.

        What is decoded stays in `shared`, for the same case's other structures.
        """
        shared = {} if shared is None else shared
        paths = [source.paths[0] for source in self.sources]
        if isinstance(self.mask, Path) and any(map(self.mask.samefile, paths)):
            self._validate_shared_file(self.mask)
        if (
            isinstance(self.mask, Path)
            and isinstance(self.within, Path)
            and self.mask.samefile(self.within)
        ):
            raise FedcrcError(
                f"{self.mask} is the truth, which new cases will not have. For data.within, give "
                "masks that were made without it."
            )
        prediction = predicted(self.sources, self.inputs, self.region, shared)
        volumes = prediction.volumes
        maps = tuple(unstacked(volume.array) for volume in volumes)
        within = self._within(volumes[0], shared)
        if self.mask is None:
            new = Voxels(
                maps, None, self._spacing(*volumes), predicted=prediction.held, within=within
            )
            if self.series:
                facing = _orientation(volumes[0]) if maps[0].ndim == 3 else None
                on_series = partial(self._on_series, volumes[0])
                return replace(new, orientation=facing, on_series=on_series)
            # A network's outline is stored as its first image is.
            like = prediction.stored or decoded(paths[0], shared)
            assert like.write
            return replace(
                new, save=partial(_save, like.write, prediction.shape, self.name + like.ending)
            )
        stored = decoded(self.mask, shared, self.own_mask, self.series, volumes[0])
        if _is_our_outline(stored):
            raise FedcrcError(
                f"{self.mask} is an outline that `fedcrc apply` wrote, and nobody has changed it. "
                "It cannot stand for the truth: give masks that were drawn without fedcrc."
            )
        mask, held = self._on_grid(
            volumes[0],
            stored,
            self.inputs.listed,
            ignored=self.ignored,
            own=self.own_mask,
            optional=bool(self.inputs.structure),
        )
        # The predictions' spacing comes first, because it is all that `apply` will have.
        spacing, truth = self._spacing(*volumes, mask), unstacked(mask.array)
        facing = _orientation(volumes[0]) if truth.ndim == 3 else None
        return Voxels(maps, truth, spacing, held, facing, prediction.held, within=within)

    def _validate_shared_file(self, path: Path) -> None:
        """One DICOM file may hold the reference and the prediction, under different names."""
        labels = [*(self.inputs.listed or ()), *(self.inputs.predicted or ())]
        has_distinct_names = (
            self.inputs.listed
            and self.inputs.predicted
            and len(set(map(label_key, labels))) == len(labels)
            and not any(map(is_number, labels))
        )
        if not (has_distinct_names and formats.holds_dicom(path)):
            raise FedcrcError(
                f"{path} is given as the truth and as the prediction. Give each its own file; or, "
                "in DICOM, its own ROI names in data.labels and data.prediction_labels."
            )

    def _on_series(self, grid: Volume, outline: Mask) -> Mask:
        path, series = self.sources[0].paths[0], self.series[0]
        if grid.affine is None:
            raise FedcrcError(
                f"{path} does not say where its voxels lie. Save it as NIfTI or NRRD, "
                "with its geometry."
            )
        own = replace(grid, array=outline.reshape(grid.array.shape))
        return lined_up(own, path, series.grid, series.path).array

    def _on_grid(
        self, grid: Volume, stored: Stored, labels: Labels, **how: Any
    ) -> tuple[Volume, Held]:
        plane = unstacked(grid.array).shape
        slices = self.inputs.slices or len(plane) == 3
        mask, held = mask_of(stored, labels, slices=slices, plane=plane, **how)
        segmentation = bool(stored.segments or stored.named) or stored.ending.lower() == ".seg.nrrd"
        mask = replace(mask, array=solid(mask.array))
        crop: Crop = "any" if segmentation else "moved"
        return lined_up(mask, stored.path, grid, self.sources[0].paths[0], crop), held

    def _within(self, grid: Volume, shared: Known) -> Mask | None:
        if self.within is None:
            return None
        stored, labels = (
            decoded(self.within, shared, False, self.series, grid),
            self.inputs.within_labels,
        )
        within = unstacked(self._on_grid(grid, stored, labels)[0].array)
        if not within.any():
            raise FedcrcError(
                f"{stored.path} is empty{f' of label {listed(labels)}' if labels else ''}, so no "
                "outline could lie within it. Check that file, and data.within_labels."
            )
        return within

    def _spacing(self, *volumes: Volume) -> Spacing:
        if self.spacing is None:
            return next(filter(None, map(unstacked_spacing, volumes)), None)
        if len(self.spacing) != len(shape := unstacked(volumes[0].array).shape):
            raise FedcrcError(f"spacing needs a length for each axis of the shape {shape}.")
        return replace(volumes[0], voxel_size=self.spacing).spacing

    def picture(self) -> NDArray[Any] | None:
        """The image on the axes of `load().mask`: grey, or 2-D with RGB last.

        None where there is no image, or none that can be read and lined up.
        """
        if self.image is None:
            return None
        try:
            bands = _bands(formats.read(self.image, self.series))
            if self.sources[0].network is None:  # a network's maps lie on the image already
                grid = predicted(self.sources[:1], self.inputs, self.region, {}).volumes[0]
                bands = [lined_up(band, self.image, grid, self.files()[0]) for band in bands]
        except FedcrcError:
            return None
        planes = [unstacked(band.array) for band in bands]
        return np.stack(planes, axis=-1) if len(planes) > 1 else next(iter(planes), None)


def as_array(values: Any) -> NDArray[Any]:
    """A torch tensor is taken wherever it lies and whatever it tracks."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        numpy_has_it = not tensor.is_floating_point() or str(tensor.dtype).endswith(_FLOATS)
        values = (tensor if numpy_has_it else tensor.float()).numpy()
    return np.asarray(values)


def is_picture(array: NDArray[Any]) -> bool:
    """A plane of bytes comes from one, and may have its soft edges."""
    return array.dtype == np.uint8 and array.squeeze().ndim == 2


def _stored(argument: str, values: Any, inputs: Inputs) -> Stored:
    """An array, as if it had been read from a file."""
    array = as_array(values)
    if array.dtype.kind not in "buif" or array.itemsize > 8 or array.ndim < 2 or not array.size:
        raise FedcrcError(f"{argument} is no image of numbers: {array.dtype}, shape {array.shape}.")
    if _is_batch(array, inputs.slices):
        raise FedcrcError(
            f"{argument} has the shape {array.shape}, like a batch of {len(array)}. Give one case "
            "in each call. If it is one thin volume, add data.slices=true."
        )
    bands = (
        array.ndim == 3
        and not inputs.slices
        and (argument in ("mask", "within") or not inputs.channels)
    )
    if colour := bands and _is_colour(array):
        array = plain_colours(array, argument)
    volume = Volume(array.astype(array.dtype.newbyteorder("="), copy=False))
    kind: Any = "picture" if colour or is_picture(array) else "array"
    colour = colour and array.ndim == 3  # and not three equal bands
    return Stored(Path(argument), volume, write_npy, ".npy", kind=kind, colour=colour)


def _is_batch(array: NDArray[Any], slices: bool) -> bool:
    """Its second axis is channels, so its first cannot be."""
    if array.ndim < 4 or len(array) == 1 or holds_classes(array, 0):
        return False
    return array.ndim > 4 or holds_classes(array, 1) or (array.shape[1] <= FEW and not slices)


def _is_colour(array: NDArray[Any]) -> bool:
    """RGB, or RGBA that is opaque. One-hot channels hold no such bright values."""
    rgb = array.dtype == np.uint8 and array.shape[2] in (3, 4) and min(array.shape[:2]) > FEW
    return bool(rgb and array[..., :3].max() > FEW and np.all(array[..., 3:] == 255))


def _save(write: Writer, shape: tuple[int, ...], name: str, mask: Mask, folder: Path) -> Path:
    write(mask.view(np.uint8).reshape(shape), folder / name)
    return folder / name


def _is_our_outline(stored: Stored) -> bool:
    return stored.ours or (
        "fedcrc" in stored.note and outline_note(stored.volume.array) in stored.note
    )


def _orientation(volume: Volume) -> tuple[int, ...] | None:
    if volume.affine is None:
        return None
    nearest = np.abs(volume.affine[:3, :3]).argmax(axis=0)
    signed = (nearest + 1) * np.sign(volume.affine[nearest, range(3)])
    return tuple(map(int, signed)) if len(set(nearest)) == 3 else None


def _bands(stored: Stored) -> list[Volume]:
    """A colour picture's three bands, or any other image's first channel."""
    array = channels_last(stored.volume.array, stored.axes, None, str(stored.path))
    count = 3 if stored.colour else 1
    spatial = (three_axes(array[..., band]) for band in range(count))
    return [replace(stored.volume, array=band) for band in spatial if band is not None]


def together(cases: Mapping[str, Iterable[Case]]) -> list[dict[str, Case]]:
    """One site's cases, each with its structures, which then share what is decoded."""
    groups: dict[str, dict[str, Case]] = {}
    for structure, own in cases.items():
        for case in own:
            groups.setdefault(case.name, {})[structure] = case
    for group in groups.values():
        _refuse_one_map(group)
    return list(groups.values())


def _refuse_one_map(group: Mapping[str, Case]) -> None:
    """It would give different structures the same outline."""
    seen: dict[Hashable, str] = {}
    for structure, case in group.items():
        files = tuple(id(source.given) if source.given else source.paths for source in case.sources)
        by_label = case.inputs.hard or (case.series and not case.sources[0].network)
        chosen = case.inputs.predicted if by_label else case.inputs.channels
        other = seen.setdefault((files, frozenset(chosen or ())), structure)
        has_other_file = isinstance(case.mask, Path) and case.mask != group[other].mask
        if has_other_file or set(group[other].inputs.labels or ()) != set(case.inputs.labels or ()):
            raise FedcrcError(
                f"{other} and {structure} would be outlined from one and the same prediction. "
                f"Give each its own channels, as structures.{structure}.channels=[2], or its own "
                "predictions."
            )
