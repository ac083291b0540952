import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from fedcrc.data.finding import find_site
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError
from fedcrc.validation import parse
from tests.data.files import blob, find, only_case, save, save_nnunet


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def names(sites):
    return {site.name: [case.name for case in site.cases.values()] for site in sites}


def test_suffixes_endings_spaces_and_dots_pair_and_clutter_is_ignored(tmp_path):
    touch(tmp_path / "n/masks", "a_seg.nii.gz", "b 1.2_mask.PNG", "c.seg.nrrd", "d_0000.png")
    touch(tmp_path / "n/net", "a_0000.npy", "b 1.2.tif", "c_pred.mha", "d_0000.png")
    touch(tmp_path / "n/net", ".DS_Store", "._a.npy", "Thumbs.db", "README.md", "dataset.json")
    touch(tmp_path, "n/images/a.png", "__MACOSX/n/masks/a.png", "outputs/run/figure.png")
    sites, problems = find(root=tmp_path)
    assert (names(sites), problems) == ({"n": ["a", "b 1.2", "c", "d_0000"]}, [])
    assert sites[0].inputs.models == ("net",)
    assert pickle.loads(pickle.dumps(sites))[0].cases == sites[0].cases


def test_all_problems_come_in_one_go_and_the_rest_is_usable(tmp_path):
    touch(tmp_path / "n", "masks/a.png", "masks/b.png", "masks/c.png", "net/a.png", "net/d.png")
    touch(tmp_path, "n/net/c.png", "n/net/c.npy", "s/GT/a.png", "s/net/a.png", "w/net/a.png")
    touch(tmp_path, "x/masks/a.dcm", "x/net/a.png", "y/tumour masks/a.png", "y/net/a.png")
    sites, problems = find(root=tmp_path, model="net")
    assert names(sites) == {"n": ["a"], "w": []}
    expected = ["has GT", "no file that", "tumour masks", "2 candidates", "d.png", "b.png"]
    assert all(text in problem for text, problem in zip(expected, problems, strict=True))


def test_skipping_counts_the_unpaired_but_never_empties_a_site(tmp_path):
    touch(tmp_path / "n", "masks/a.png", "masks/b.png", "net/a.png", "net/d.png")
    (site,), problems = find(root=tmp_path, skip_unpaired=True)
    assert (len(site.cases), site.unpaired, problems) == (1, 2, [])
    touch(tmp_path / "s", "masks/a.png", "net/other.png")
    assert "Site s" in find(root=tmp_path, skip_unpaired=True)[1][0]


def test_a_model_is_never_chosen_among_several(tmp_path):
    touch(tmp_path, "n/masks/a.png", "n/unet/a.png", "s/masks/a.png", "s/swin/a.png")
    with pytest.raises(FedcrcError, match="swin, unet"):
        find(root=tmp_path)
    with pytest.raises(FedcrcError, match="Did you mean unet"):
        find(root=tmp_path, model="unett")
    assert find(True, root=tmp_path)[0][0].inputs.models == ("swin", "unet")
    sites, problems = find(root=tmp_path, own_models=True)
    assert ([site.inputs.models for site in sites], problems) == ([("unet",), ("swin",)], [])


def test_a_hospital_gets_its_own_site_under_the_given_name(tmp_path):
    touch(tmp_path, "n/masks/a.png", "n/net/a.png", "s/masks/b.png", "s/net/b.png")
    assert names([find_site(Files(root=tmp_path / "n"), "x")]) == {"x": ["a"]}
    assert names([find_site(Files(root=tmp_path), "s")]) == {"s": ["b"]}
    with pytest.raises(FedcrcError, match="none is called x"):
        find_site(Files(root=tmp_path), "x")


def test_the_key_follows_content_and_settings_but_not_names(tmp_path):
    probabilities, mask = blob()
    root = tmp_path / "one"
    save(root / "masks/a.npy", mask)
    save_nnunet(root / "net", "a", probabilities)
    shutil.copytree(root, tmp_path / "two")
    (tmp_path / "two/net").rename(tmp_path / "two/renamed")
    keys = [only_case(root).key()]
    assert only_case(tmp_path / "two").key() == keys[0]
    for settings in ({"labels": 1}, {"channels": 1}, {"values": "logits"}, {"region": "core"}):
        keys.append(only_case(root, **settings).key())
    for name in ("masks/a.npy", "net/a.npz", "net/a.nii.gz"):
        save(root / name, ~mask)
        keys.append(only_case(root).key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"region": "whole_tumor"}, "Did you mean whole_tumour"),
        ({"labels": [0, 1]}, "background"),
        ({"channels": [1, 1]}, "repeats"),
        ({"channels": -1}, "data.channels"),
        ({"model": "a", "models": ["b"]}, "not both"),
        ({"root": "no such folder"}, "does not exist"),
        ({}, "data.root is required"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(FedcrcError, match=message):
        find(**settings)


def config(name, **overrides):
    shipped = OmegaConf.load(Path(__file__).parents[2] / f"conf/data/{name}.yaml")
    OmegaConf.set_struct(shipped, True)
    given = {key: str(v) if isinstance(v, Path) else v for key, v in overrides.items()}
    return OmegaConf.to_object(OmegaConf.merge(shipped, given))


def test_the_shipped_configs_hold_the_defaults():
    assert parse(Files, config("folders", root="r")) == Files("r", values="probabilities")
    assert parse(Files, config("brats", root=2024)) == Files(
        "2024", "brats", values="probabilities"
    )
    assert parse(Files, config("manifest", manifest="m")).manifest == Path("m")


def test_nnunet_output_gives_probabilities_or_hard_masks(tmp_path):
    probabilities, mask = blob()
    save_nnunet(tmp_path / "out", "a", probabilities)
    save(tmp_path / "labelsTs/a.nii.gz", mask)
    places = {"root": tmp_path / "out", "masks": tmp_path / "labelsTs"}
    soft = only_case(**config("nnunet", channels=1, **places)).load()
    hard = only_case(**config("nnunet", values="labels", **places)).load()
    assert np.array_equal(soft.maps[0], probabilities)
    assert np.array_equal(hard.maps[0] == 255, probabilities > 0.5)


def test_fets_deals_subjects_to_sites_and_reports_strays(tmp_path):
    subjects = [f"S_{i:02}" for i in range(9)]
    touch(tmp_path / "data", *(f"HGG/{s}/{s}_{m}.nii.gz" for s in subjects for m in ("seg", "t1")))
    touch(tmp_path / "maps", *(f"{s}.nii.gz" for s in subjects))
    rows = [f"{'01' if i < 6 else 2},{s}" for i, s in enumerate(subjects[:8])] + ["01,S_99"]
    (tmp_path / "data/partitioning_1.csv").write_text("\n".join(["Partition_ID,Subject_ID", *rows]))
    sites, problems = find(**config("fets", root=tmp_path / "data", predictions=tmp_path / "maps"))
    assert names(sites) == {"01": subjects[:6]}
    assert "S_08" in problems[0]
    assert "no mask for 1 case(s): S_99" in problems[1]


CLEAN = "site,case,mask,prediction,patient\nn,007,m/1.png,p/1.png,01\nn,7,m/2.png,p/2.png,01\n"


def from_manifest(root, text, encoding="utf-8", **settings):
    touch(root, "m/1.png", "m/2.png", "p/1.png", "p/2.png")
    (root / "cases.csv").write_bytes(text.encode(encoding))
    return find(kind="manifest", manifest=root / "cases.csv", **settings)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "Our cases,,,,\n\n" + CLEAN.replace("\n", ",,\n") + ",,,,\n",
        CLEAN.replace(",", " , ").replace("/", "\\"),
        CLEAN.replace("case", "Case ID").replace("patient", "PatientID"),
    ],
)
def test_spreadsheet_forms_of_a_manifest_read_alike(tmp_path, text):
    (site,), problems = from_manifest(tmp_path, text)
    assert not problems
    assert [(c.name, c.patient, c.mask) for c in site.cases.values()] == [
        ("007", "01", tmp_path / "m/1.png"),
        ("7", "01", tmp_path / "m/2.png"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n,7,", "n,007,", "line 3 (007, as on line 2)"),
        ("n,7,", ",7,", "line 3, has no site"),
        ("n,7,", "N,7,", "'N' and 'n'"),
        ("n,7,", "n\0,7,", "hidden character"),
        ("n,7,", "n,1.2E+15,", "rounded"),
        ("2.png,01", "2.png,", "line 3, has no patient"),
        ("2.png,01", "2.png,1", "'01' and '1'"),
        ("2.png,01", "2.png,Smith, J", "more cells"),
        ("m/2.png", "m/3.png", "3.png), names files that do not exist"),
    ],
)
def test_a_slip_in_a_manifest_is_reported(tmp_path, old, new, message):
    assert message in from_manifest(tmp_path, CLEAN.replace(old, new))[1][0]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (CLEAN.replace("1.png,01", '1.png,"01'), "utf-8", "Check its quotes"),
        (CLEAN.replace("patient", "subject_id"), "utf-8", "data.columns.patient=subject_id"),
        (CLEAN.replace("site", "centre").replace("n,7", "s,7"), "utf-8", "columns.site=centre"),
        (CLEAN.partition("\n")[2], "utf-8", "header row"),
    ],
)
def test_an_unusable_manifest_is_refused_with_the_cause(tmp_path, text, encoding, message):
    with pytest.raises(FedcrcError, match=message):
        from_manifest(tmp_path, text, encoding)


def test_a_manifest_may_hold_several_models(tmp_path):
    text = "mask,prediction_UNet,swin\nm/1.png,p/1.png,p/2.png\n"
    (site,), problems = from_manifest(tmp_path, text, models=["swin", "UNet"])
    assert not problems
    assert [source.paths[0].name for source in next(iter(site.cases.values())).sources] == [
        "2.png",
        "1.png",
    ]
