import functools
import hashlib
import http.server
import json
import shutil
import threading

import numpy as np
import pytest
import yaml

from fedcrc.data.models import bundle as bundles
from fedcrc.data.models.network import Network
from fedcrc.data.models.runner import predict
from fedcrc.errors import FedcrcError

MRI = ("T1c", "T1", "T2", "FLAIR")


def step(name, **settings):
    return {"_target_": name, "keys": "image", **settings}


def after(name, **settings):
    return step(name, keys="pred", **settings)


def run(bundle, *images, **settings):
    return predict(Network(bundle=str(bundle), **settings), images).array


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_bundle_that_reorients_resamples_and_crops_agrees_with_monai(workshop):
    steps = [
        step("EnsureChannelFirstd"),
        step("Orientationd", axcodes="RAS"),
        step("Spacingd", pixdim=[1.5, 1.5, 1.5]),
        step("CropForegroundd", source_key="image"),
        step("NormalizeIntensityd"),
        step("EnsureTyped", device="@device"),
    ]
    post = [after("Activationsd", softmax=True), after("AsDiscreted", argmax=True)]
    bundle = workshop.bundle(
        "b",
        workshop.architecture(out_channels=3),
        steps,
        post,
        reading={"ensure_channel_first": False},
    )
    affine = np.array([[0, -1.2, 0, 9], [0.8, 0, 0, -4], [0, 0, 2.5, 1], [0, 0, 0, 1]])
    array = np.pad(np.random.default_rng(0).uniform(1, 2, (20, 14, 9)), 4).astype(np.float32)
    image = workshop.image(array=array, affine=affine)
    np.testing.assert_allclose(run(bundle, image), workshop.by_monai(bundle, [image]), atol=1e-5)


@pytest.mark.parametrize("reverse", [True, False])
def test_a_picture_reaches_a_bundle_with_the_axes_that_monai_gives_it(workshop, reverse):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := workshop.folder / "frame.png")
    bundle = workshop.bundle(
        architecture=workshop.architecture(spatial_dims=2, in_channels=3),
        channels=("R", "G", "B"),
        window=(16, 16),
        reading={"reader": "PILReader", "reverse_indexing": reverse},
    )
    expected = workshop.by_monai(bundle, [path])
    np.testing.assert_allclose(
        run(bundle, path), expected.swapaxes(0, 1) if reverse else expected, atol=1e-5
    )


def test_a_yaml_config_gives_the_same_map(workshop):
    bundle, image = workshop.bundle(), workshop.image()
    expected = run(bundle, image)
    config = bundle / "configs" / "inference.json"
    config.with_suffix(".yaml").write_text(yaml.safe_dump(json.loads(config.read_text())))
    config.unlink()
    assert np.array_equal(run(bundle, image, device="cpu"), expected)


def test_two_bundles_each_run_their_own_scripts(workshop):
    image, maps = workshop.image(), []
    for name, value in (("a", 0), ("b", 1)):
        inferer = {"_target_": "scripts.own.Flat"}
        bundle = workshop.bundle(name, inferer=inferer)
        (bundle / "scripts").mkdir()
        (bundle / "scripts" / "__init__.py").touch()
        (bundle / "scripts" / "own.py").write_text(
            f"class Flat:\n    def __call__(self, x, network): return x * 0 + {value}\n"
        )
        maps.append(run(bundle, image).mean())
    assert maps == pytest.approx([0.5, 1 / (1 + np.exp(-1))])


def test_an_activation_is_never_guessed(workshop):
    image = workshop.image()
    silent = workshop.bundle("silent", after=[after("AsDiscreted", threshold=0)])
    with pytest.raises(FedcrcError, match="does not say how"):
        run(silent, image)
    explicit = workshop.bundle("explicit")
    assert np.array_equal(run(silent, image, activation="sigmoid"), run(explicit, image))
    with pytest.raises(FedcrcError, match="applies a sigmoid"):
        run(explicit, image, activation="none")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"steps": [step("RandFlipd")]}, "is random"),
        ({"steps": [step("NoSuchTransformd")]}, "NoSuchTransformd"),
        ({"reading": {"as_closest_canonical": True}}, "its own NibabelReader settings"),
        ({"evaluator": {"inferer": "@other"}}, "does not use the entry called inferer"),
        ({"other": "$@bundle_root + '/models/fold1.pt'"}, "several checkpoints"),
        (
            {"after": [after("Lambdad", func="$lambda x: x / 2"), after("Activationsd")]},
            "more than a sigmoid",
        ),
    ],
)
def test_a_bundle_that_fedcrc_would_not_run_as_written_is_refused(workshop, settings, cause):
    with pytest.raises(FedcrcError, match=cause):
        run(workshop.bundle(**settings), workshop.image())


@pytest.mark.parametrize(
    ("modalities", "cause"),
    [
        (("t1", "t1ce", "t2", "flair"), r"order \[t1ce,t1,t2,flair\]"),
        (("t1ce", "t1", "t2"), "is given 3"),
        (("0000", "0001", "0002", "0003"), r"channel_names=\[T1c,T1,T2,FLAIR\]"),
    ],
)
def test_channels_must_be_known_to_be_in_the_bundles_order(workshop, modalities, cause):
    images = [workshop.image(f"{name}.nii.gz") for name in modalities]
    with pytest.raises(FedcrcError, match=cause):
        run(workshop.bundle(channels=MRI), *images, modalities=modalities)


def test_one_file_of_four_channels_runs_once_they_are_named(workshop):
    bundle = workshop.bundle(channels=MRI)
    array = np.random.default_rng(0).random((12, 10, 8, 4), dtype=np.float32)
    apart = [workshop.image(f"{i}.nii.gz", array=array[..., i]) for i in range(4)]
    together = workshop.image(array=array)
    with pytest.raises(FedcrcError, match="cannot tell"):
        run(bundle, together)
    expected = run(bundle, *apart, modalities=("t1c", "t1n", "t2w", "t2f"))
    assert np.array_equal(run(bundle, together, channel_names=MRI), expected)


@pytest.fixture
def mirror(tmp_path):
    (folder := tmp_path / "mirror").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/tiny.zip"
        server.shutdown()


def test_a_named_bundle_is_downloaded_once_and_a_failure_leaves_nothing(workshop, mirror):
    folder, url = mirror
    bundle, image = workshop.bundle("tiny"), workshop.image()
    named = Network(bundle="tiny", version="0.1.0", url=url)
    with pytest.raises(FedcrcError, match="could not be downloaded"):
        named.fingerprint()
    shutil.make_archive(folder / "tiny", "zip", workshop.folder, "tiny")
    assert named.fingerprint() == Network(bundle=str(bundle)).fingerprint()
    (folder / "tiny.zip").unlink()
    assert np.array_equal(predict(named, (image,)).array, run(bundle, image))


@pytest.mark.parametrize(
    ("version", "damage", "cause"),
    [("0.2.0", b"", None), ("0.3.0", b"", "is version 0.2.0"), ("0.2.0", b"x", "has the checksum")],
)
def test_a_download_must_be_the_version_and_the_file_that_the_zoo_lists(
    workshop, mirror, monkeypatch, tmp_path, version, damage, cause
):
    folder, url = mirror
    metadata = workshop.bundle("tiny") / "configs/metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"version": "0.2.0"}))
    shutil.make_archive(folder / "tiny", "zip", workshop.folder, "tiny")
    packed = (folder / "tiny.zip").read_bytes()
    entry = {"source": url, "checksum": hashlib.sha1(packed).hexdigest()}
    (folder / "zoo.json").write_text(json.dumps({f"tiny_v{version}": entry}))
    (folder / "tiny.zip").write_bytes(packed + damage)
    monkeypatch.setattr(bundles, "ZOO", url.replace("tiny.zip", "zoo.json"))
    monkeypatch.setenv("FEDCRC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(folder)
    if cause is None:
        assert Network(bundle="tiny", version=version).open_bundle().config()
        return
    with pytest.raises(FedcrcError, match=cause):
        Network(bundle="tiny", version=version).open_bundle()
    assert not list((tmp_path / "cache/bundles").iterdir())


@pytest.mark.parametrize("highres", [True, False])
def test_weights_follow_the_switch_that_also_sets_the_spacing(workshop, highres):
    bundle = workshop.bundle(
        switches={"highres": highres},
        name_of_weights="$'model.pt' if @switches#highres else 'model_lowres.pt'",
        checkpoint={"load_path": "$@bundle_root + '/models/' + @name_of_weights"},
    )
    low = workshop.module(workshop.architecture(), seed=1).state_dict()
    workshop.torch.save(low, bundle / "models/model_lowres.pt")
    names = ["model.pt", "model_lowres.pt"]
    right, wrong = (bundle / "models" / name for name in (names if highres else names[::-1]))
    image, renamed = workshop.image(), shutil.copy(wrong, workshop.folder / "mine.pt")
    assert np.array_equal(run(bundle, image), run(bundle, image, weights=right))
    with pytest.raises(FedcrcError, match=f"is set up for {right.name}"):
        run(bundle, image, weights=renamed)


@pytest.mark.parametrize("reader", ["ITKReader", "itkreader", {"_target_": "ITKReader"}])
def test_a_bundle_that_names_the_itk_reader_runs_without_itk(workshop, reader):
    image, named = workshop.image(), workshop.bundle("itk", reading={"reader": reader})
    assert np.array_equal(run(named, image), run(workshop.bundle(), image))
    turned = workshop.bundle("turned", reading={"reader": reader, "reverse_indexing": True})
    with pytest.raises(FedcrcError, match="its own ITKReader settings"):
        run(turned, image)
