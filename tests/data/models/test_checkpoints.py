"""A bundle gives the weights and the output that MONAI would give."""

import numpy as np
import pytest

from fedcrc import FedcrcError
from fedcrc.data.models.network import Network
from fedcrc.data.models.runner import predict


def create_loader(path="models/model.pt", key="model", **options):
    return {
        "_target_": "CheckpointLoader",
        "load_path": f"$@bundle_root + '/{path}'",
        "load_dict": {key: "@network"},
        **options,
    }


def run_bundle(bundle, image):
    return predict(Network(bundle=str(bundle)), [image]).array


@pytest.mark.parametrize(
    ("path", "key"),
    [("models/model.pt", "ema"), ("models/best.pt", "model"), ("models/fold0/model.pt", "teacher")],
)
def test_the_weights_are_those_that_the_loader_names(workshop, path, key):
    image, architecture = workshop.image(), workshop.architecture()
    expected = workshop.by_monai(workshop.bundle("reference"), [image])
    disabled_loader = create_loader(key="other", _disabled_=True)
    bundle = workshop.bundle(handlers=[disabled_loader, create_loader(path, key)])
    loaded, other = (workshop.module(architecture, seed).state_dict() for seed in (0, 1))
    workshop.torch.save(other, bundle / "models/model.pt")
    (bundle / path).parent.mkdir(exist_ok=True)
    workshop.torch.save({"model": other, key: loaded}, bundle / path)
    np.testing.assert_allclose(run_bundle(bundle, image), expected, atol=1e-5)


def test_the_key_is_part_of_the_fingerprint(workshop):
    states = [workshop.module(workshop.architecture(), seed).state_dict() for seed in (0, 1)]
    fingerprints = set()
    for key in ("model", "ema"):
        bundle = workshop.bundle(key, handlers=[create_loader(key=key)])
        workshop.torch.save({"model": states[0], "ema": states[1]}, bundle / "models/model.pt")
        fingerprints.add(Network(bundle=str(bundle)).fingerprint())
    assert len(fingerprints) == 2


def test_loaders_that_disagree_are_refused(workshop):
    bundle = workshop.bundle(handlers=[create_loader(), create_loader(key="ema")])
    with pytest.raises(FedcrcError, match="ema"):
        run_bundle(bundle, workshop.image())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("compose_lazy", "step_lazy"), [(None, True), (False, True), (True, False)]
)
def test_lazy_transforms_are_applied(workshop, compose_lazy, step_lazy):
    def create_bundle(name, compose_lazy, step_lazy):
        steps = [
            {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
            {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS", "lazy": step_lazy},
        ]
        compose = {"_target_": "Compose", "transforms": steps, "lazy": compose_lazy}
        return workshop.bundle(name, preprocessing=compose)

    image = workshop.image(affine=np.diag([-1.0, -1, 1, 1]))
    expected = workshop.by_monai(create_bundle("eager", False, False), [image])
    actual = run_bundle(create_bundle("lazy", compose_lazy, step_lazy), image)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("load_dict", "is_resolved"),
    [
        ("${'ema': @network}", True),
        ("$dict(ema=@network)", True),
        ("@targets", True),
        ("${@key: @network}", False),
        ({"teacher": "@network"}, False),
    ],
)
def test_a_load_dict_is_resolved_or_refused(workshop, load_dict, is_resolved):
    image, architecture = workshop.image(), workshop.architecture()
    entries = {"key": "ema", "targets": {"ema": "@network"}}
    bundle = workshop.bundle(handlers=[create_loader(load_dict=load_dict)], **entries)
    expected = workshop.by_monai(bundle, [image])
    loaded, other = (workshop.module(architecture, seed).state_dict() for seed in (0, 1))
    workshop.torch.save({"model": other, "ema": loaded}, bundle / "models/model.pt")
    if is_resolved:
        np.testing.assert_allclose(run_bundle(bundle, image), expected, atol=1e-5)
    else:
        with pytest.raises(FedcrcError, match="load_dict"):
            run_bundle(bundle, image)
