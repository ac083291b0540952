"""Takes an image to the model's grid, and its probabilities back."""

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform
from monai.transforms.lazy.functional import (
    apply_pending_transforms,
    apply_pending_transforms_in_order,
)
from numpy.typing import NDArray

from fedcrc.data.models.images import Image
from fedcrc.data.models.pipeline import Pipeline

_OVERSHOOT = 0.5  # more than cubic interpolation gives at a sharp corner


def prepare(pipeline: Pipeline, image: Image) -> MetaTensor:
    """The model's input, which carries a record of the steps that `restore` undoes."""
    affine = np.eye(4) if image.affine is None else image.affine
    meta = {"original_affine": affine.copy(), "spatial_shape": np.array(image.array.shape[1:])}
    tensor = MetaTensor(torch.from_numpy(image.array), affine=torch.tensor(affine), meta=meta)
    data = {pipeline.key: tensor}
    for step in pipeline.steps:
        data = apply_pending_transforms_in_order(step, data)  # those of lazy steps
        recorded = len(data[pipeline.key].applied_operations)
        data = _apply(step, step, data, pipeline)
        if not _is_undone(step):
            del data[pipeline.key].applied_operations[recorded:]
    return apply_pending_transforms(data, None)[pipeline.key]


def restore(
    pipeline: Pipeline, probabilities: torch.Tensor, prepared: MetaTensor, image: Image
) -> NDArray[Any]:
    """The probabilities on the image's grid, channels first; 0 where it was cropped."""
    record = prepared.applied_operations
    data = {pipeline.key: MetaTensor(probabilities, meta=prepared.meta, applied_operations=record)}
    for step in filter(_is_undone, reversed(pipeline.steps)):
        data = _apply(step, step.inverse, data, pipeline)
    restored = data[pipeline.key]
    moved = image.affine is not None and not np.allclose(restored.affine, image.affine, atol=1e-3)
    if restored.shape[1:] != image.array.shape[1:] or moved:
        raise ValueError("its preprocessing moves voxels in a way that MONAI cannot undo")
    array: NDArray[Any] = restored.as_tensor().float().cpu().numpy()
    if not -_OVERSHOOT <= array.min() <= array.max() <= 1 + _OVERSHOOT:
        raise ValueError("undoing its preprocessing changes the probabilities' values")
    return array.clip(0, 1, out=array)


def _is_undone(step: Any) -> bool:
    """MONAI can invert NormalizeIntensity, which would turn probabilities into intensities."""
    on_values = any(".transforms.intensity." in kind.__module__ for kind in type(step).__mro__)
    return isinstance(step, InvertibleTransform) and not on_values


def _apply(step: Any, action: Any, data: dict[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    """Call a step, or its inverse, whether it is written for dictionaries or for arrays."""
    if pipeline.on_dictionaries or isinstance(step, MapTransform):
        return dict(action(data))
    return {**data, pipeline.key: action(data[pipeline.key])}
