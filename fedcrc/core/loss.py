"""What alpha bounds. Each loss lies in [0, 1] and never rises as the outline grows."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache, cached_property, partial
from typing import Annotated, Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from fedcrc.core.case import Word
from fedcrc.core.levels import Floats
from fedcrc.core.structure import noun
from fedcrc.errors import FedcrcError, nearest
from fedcrc.validation import TRANSIENT, Options, imported, parse

BuiltIn = Literal["voxels", "lesions", "patients"]
LOSSES: tuple[BuiltIn, ...] = get_args(BuiltIn)
_SLACK = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Counts:
    """One case with the structure, as a loss of your own gets it.

    Curves have a value for each level, from the smallest outline to the whole image.

    Attributes:
        found: The true voxels inside the outline, with shape (levels,).
        total: The true voxels.
        size: The outline's voxels, with shape (levels,).
        voxel_ml: One voxel's millilitres; NaN unless the case is 3-D and has a spacing.
        lesion_sizes: Each lesion's voxels, with shape (lesions,). Specks are left out.
        lesions_found: Each lesion's voxels inside the outline, with shape (lesions, levels).

    Raises:
        Nothing of its own.

    Example:
        >>> def worst_lesion(case):
        ...     return 1 - (case.lesions_found / case.lesion_sizes[:, None]).min(axis=0)
        >>> site = fedcrc.testing.example_site("north", 40)
        >>> fedcrc.calibrate([site], loss=worst_lesion).loss.name
        'worst_lesion'
    """

    found: Floats
    size: Floats
    voxel_ml: float
    entries: NDArray[np.int32] | None  # by part and level; None where the mask is one part
    min_voxels: int

    @property
    def total(self) -> float:
        return float(self.found[-1])

    @property
    def lesion_sizes(self) -> Floats:
        return self.lesions_found[:, -1]

    @cached_property
    def lesions_found(self) -> Floats:
        if self.entries is None:
            return self.found[None]
        part, level, voxels = self.entries
        _, is_lesion = part_sizes(self.entries, self.min_voxels)
        entering, kept = np.zeros((is_lesion.sum(), len(self.found))), is_lesion[part]
        entering[is_lesion.cumsum()[part[kept]] - 1, level[kept]] = voxels[kept]
        return entering.cumsum(axis=1)


@dataclass(frozen=True)
class Loss(Options):
    """What α bounds. Results show all three built-in figures, so every field applies to each.

    Wherever a `Loss` is taken, so is its name, a dict of its fields, or a function of your own.

    Attributes:
        name: "voxels": the share of the structure that is missed. "lesions": the share of its
            lesions that are missed. "patients": the share of patients with over `limit` missed.
        cover: A lesion is missed if less than this share of it is in the outline.
        min_voxels: A connected part of a mask with fewer voxels is a speck, and no lesion. The
            largest part of a mask is always a lesion.
        limit: The share of a patient's structure that may be missed.
        function: Your own loss: from a case's `Counts`, a curve of shape (levels,) that lies in
            [0, 1], never rises, and ends at 0. Only simulated sites run it.
        promise: What your own loss controls, in words, with `{alpha}` and `{structure}`. By
            default, the function's attribute `promise`, or else words made from its name.

    Raises:
        FedcrcError: If a field is out of range, or the name is unknown.

    Example:
        >>> fedcrc.Loss("patients", limit=0.2).controlled(0.1)
        'at most 1 patient in 10 has more than 20% missed'
    """

    name: Word = "voxels"
    cover: Annotated[float, Field(gt=0, le=1)] = 0.5
    min_voxels: Annotated[int, Field(ge=1, le=10**9)] = 5
    limit: Annotated[float, Field(ge=0, lt=1)] = 0.2
    function: Annotated[Callable[[Counts], ArrayLike] | None, TRANSIENT] = field(
        default=None, compare=False, repr=False
    )
    promise: Annotated[str, Field(max_length=400)] | None = None

    def _check_together(self) -> None:
        if self.function:
            name = _name_of(self.function) if self.name in LOSSES else self.name
            name = f"own {name}" if name in LOSSES else name
            usual = f"the loss {name} of {{structure}} is at most {{alpha}}"
            promise = self.promise or str(getattr(self.function, "promise", usual))
            vars(self).update(name=name, promise=promise)
        elif self.is_own and not self.promise:
            raise FedcrcError(f"loss={self.name} is unknown. {nearest(self.name, LOSSES)}")
        elif self.promise and not self.is_own:
            raise FedcrcError(f"loss={self.name} has its own words. Leave out loss.promise.")

    @property
    def is_own(self) -> bool:
        return self.name not in LOSSES

    @property
    def rules(self) -> tuple[float, int, float]:
        """What the figures of lesions and patients depend on."""
        return self.cover, self.min_voxels, self.limit

    def controlled(self, alpha: float, structure: str = "") -> str:
        """What is promised, as a clause."""
        of = f" of {noun(structure)}" if structure else ""
        if self.name == "patients":
            one_in = round(1 / alpha)
            few = f"1 patient in {one_in} has"
            few = few if abs(one_in * alpha - 1) < _SLACK else f"{share(alpha)} of patients have"
            return f"at most {few} more than {share(self.limit)}{of} missed"
        if self.name == "lesions":
            return (
                f"at most {share(alpha)} of a patient's lesions{of} are missed (under "
                f"{share(self.cover)} covered)"
            )
        text = self.promise or "at most {alpha} of {structure} is missed"
        return text.replace("{alpha}", share(alpha)).replace("{structure}", noun(structure))

    def measured(self, risk: float, structure: str = "") -> str:
        """A mean of it, as a clause."""
        clauses = {
            "voxels": f"{risk:.1%} of {noun(structure)} is missed",
            "lesions": f"{risk:.1%} of a patient's lesions are missed",
            "patients": f"{risk:.1%} of patients have more than {share(self.limit)} missed",
        }
        return clauses.get(self.name, f"the loss {self.name} is {risk:.1%}")

    def title(self, name: str | None = None) -> str:
        """A heading for its figure, or for another built-in one's."""
        titles = {
            "voxels": "Voxels missed",
            "lesions": "Lesions missed",
            "patients": f"Patients over {share(self.limit)}",
        }
        return titles.get(name or self.name, f"Loss {self.name}")

    def of_own(self, case: Counts) -> Floats:
        """The user's curve, which every guarantee needs to be as `function` is described."""
        if self.function is None:
            raise FedcrcError(
                f"The loss {self.name} is your own, and no file holds its code. Give it again, "
                "with `loss`."
            )
        try:
            curve = np.asarray(self.function(case), float)
        except Exception as error:  # the user's code
            raise FedcrcError(f"The loss {self.name} failed: {error!r}.") from error
        if curve.shape != case.found.shape:
            fault = f"has the shape {curve.shape}, not {case.found.shape}"
        elif not -_SLACK <= curve.min() <= curve.max() <= 1 + _SLACK:
            fault = f"runs from {curve.min():g} to {curve.max():g}"
        elif np.any(np.diff(curve) > _SLACK):
            fault = "rises as the outline grows"
        elif curve[-1] > _SLACK:
            fault = f"is {curve[-1]:g} for the whole image"
        else:
            return np.minimum.accumulate(curve.clip(0, 1))
        raise FedcrcError(
            f"The loss {self.name} {fault}. It must give a value in [0, 1] for each level, never "
            "rise, and end at 0."
        )


def share(value: float) -> str:
    return f"{100 * value:.4g}%"


def loss_of(given: Any, usual: Loss | None = None, key: str = "loss") -> Loss:
    """A `Loss`, a name, a function, or a dict of fields. What is left open is as in `usual`."""
    usual = usual or Loss()
    if given is None or isinstance(given, Loss):
        return given or usual
    if not isinstance(given, Mapping):
        given = {"function": given} if callable(given) else {"name": given}
    values = {name: value for name, value in given.items() if value is not None}
    if target := values.pop("_target_", None):
        options = {name: values.pop(name) for name in [*values] if name not in vars(usual)}
        values["function"] = _made(imported(str(target), "loss"), json.dumps(options))
        values.setdefault("name", _call_words(str(target).rpartition(".")[2], options))
    if values.keys() & {"name", "function"}:
        usual = replace(usual, name="voxels", function=None, promise=None)
    if isinstance(values.get("function"), type):
        raise FedcrcError(f"Give an instance, as {values['function'].__name__}(), not the class.")
    return parse(Loss, vars(usual) | values, key)


@cache  # configurations that name one loss get one function
def _made(target: Any, given: str) -> Any:
    """A class is given its options, and a function has them bound."""
    options = json.loads(given)
    try:
        if isinstance(target, type):
            return target(**options)
        inspect.signature(target).bind(None, **options)
    except TypeError as error:
        raise FedcrcError(f"The loss {_name_of(target)} cannot be made: {error}.") from None
    bound = partial(target, **options)
    vars(bound).update(vars(target))  # its promise
    return bound if options else target


def _name_of(function: Any) -> str:
    """With its options, where they can be seen, so that results tell two settings apart."""
    if isinstance(function, partial):
        return _call_words(_name_of(function.func), function.keywords)
    if is_dataclass(function) and not isinstance(function, type):
        return repr(function).rpartition("<locals>.")[2][:200]
    return str(getattr(function, "__name__", type(function).__name__))


def _call_words(name: str, options: Mapping[str, Any]) -> str:
    given = ", ".join(f"{key}={value}" for key, value in sorted(options.items()))
    return f"{name}({given})"[:200] if given else name


def own_losses(losses: Iterable[Loss]) -> dict[str, Loss]:
    """By name, which is all that a request holds of them."""
    own: dict[str, Loss] = {}
    for loss in losses:
        if loss.is_own and own.setdefault(loss.name, loss).function != loss.function:
            raise FedcrcError(
                f"Two of your losses are called {loss.name}. Name each, as in "
                'fedcrc.Loss("mine", function=f).'
            )
    return own


def part_sizes(entries: NDArray[np.int32], min_voxels: int) -> tuple[Floats, NDArray[np.bool_]]:
    """Each connected part's voxels, and whether it is a lesion."""
    sizes = np.bincount(entries[0], entries[2])
    return sizes.astype(float), sizes >= min(min_voxels, sizes.max())


def is_missed(found: Floats, size: Floats, cover: float) -> NDArray[np.bool_]:
    """A lesion that is covered exactly as far as is asked is found."""
    return found < cover * size * (1 - 1e-12)


def lesions_missed(entries: NDArray[np.int32], loss: Loss, levels: int) -> Floats:
    """The share of a mask's lesions that each level misses."""
    part, level, voxels = entries
    sizes, is_lesion = part_sizes(entries, loss.min_voxels)
    found = voxels.cumsum() - (sizes.cumsum() - sizes)[part]
    before, after = (is_missed(own, sizes[part], loss.cover) for own in (found - voxels, found))
    reached = np.bincount(level[is_lesion[part] & before & ~after], minlength=levels).cumsum()
    return np.asarray((reached[-1] - reached) / reached[-1])
