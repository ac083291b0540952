import os
import shutil

import numpy as np
import pytest

from fedcrc import FedcrcError, storage
from fedcrc.core.levels import Grid, Scoring, Sets
from fedcrc.data.building import score_sites
from fedcrc.data.case import Case
from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from fedcrc.federation.fit import common_profile
from tests.helpers import blob, save, write_sites


@pytest.fixture
def decoded(monkeypatch, tmp_path):
    """The names of the cases whose files were decoded, with a cache of the test's own."""
    monkeypatch.setenv("FEDCRC_CACHE", str(tmp_path / ".cache"))
    names, load = [], Case.load
    monkeypatch.setattr(Case, "load", lambda case, *a: names.append(case.name) or load(case, *a))
    return names


def counts(root, *scorings, **settings):
    scorings = scorings or (Scoring(),)
    tables = score_sites(find_sites(Files(root=root, **settings)), scorings)
    common_profile({name: own[scorings[0]].profile for name, own in tables.items()})
    return tables["a"][scorings[0]].counts


def test_cases_are_decoded_once_for_many_scorings_and_not_again(tmp_path, decoded):
    write_sites(tmp_path, {"a": 4})
    before = sorted(tmp_path.glob("a/**/*"))
    first = counts(tmp_path, Scoring(), Scoring(grid=Grid(size=50)))
    assert np.array_equal(counts(tmp_path), first)
    assert len(decoded) == 4
    assert sorted(tmp_path.glob("a/**/*")) == before


def test_a_changed_file_is_redone_alone_even_with_its_old_size_and_time(
    tmp_path, decoded, monkeypatch
):
    monkeypatch.setattr(storage, "_WORTH_REMEMBERING_BYTES", 0)
    monkeypatch.setattr(storage, "_SETTLED_NS", 0)
    write_sites(tmp_path, {"a": 4})
    first, path = counts(tmp_path), tmp_path / "a/unet/patient0x2.npy"
    stat = path.stat()
    np.save(path, np.load(path) ** 2)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    decoded.clear()

    second = counts(tmp_path)

    assert decoded == ["patient0x2"]
    assert (first != second).any(axis=(1, 2, 3)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("scoring", [Scoring(Sets("threshold")), Scoring(grid=Grid("uniform"))])
def test_another_set_setting_is_scored_anew(tmp_path, decoded, scoring):
    write_sites(tmp_path, {"a": 3})
    assert not np.array_equal(counts(tmp_path), counts(tmp_path, scoring))
    assert len(decoded) == 6


def test_a_damaged_cache_entry_is_redone(tmp_path, decoded):
    write_sites(tmp_path, {"a": 3})
    first, entry = counts(tmp_path), next((tmp_path / ".cache/rows").iterdir())
    entry.write_bytes(entry.read_bytes()[:-4] + b"\x01\0\0\0")
    assert np.array_equal(counts(tmp_path), first)
    assert len(decoded) == 4


def test_after_a_bad_file_is_fixed_only_that_case_is_scored(tmp_path, decoded):
    write_sites(tmp_path, {"a": 4})
    path = tmp_path / "a/unet/patient0x1.npy"
    good = np.load(path)
    np.save(path, good * np.nan)
    with pytest.raises(FedcrcError, match=r"patient0x1.*NaN"):
        counts(tmp_path)
    np.save(path, good)
    decoded.clear()
    counts(tmp_path)
    assert decoded == ["patient0x1"]


def test_real_maps_that_are_flipped_stop_the_run(tmp_path, shared):
    from PIL import Image

    shutil.copytree(
        shared / "polyps/kvasir/masks", tmp_path / "a/masks", copy_function=shutil.copyfile
    )
    (tmp_path / "a/su").mkdir()
    for path in (shared / "polyps/kvasir/su").iterdir():
        Image.fromarray(np.asarray(Image.open(path))[::-1]).save(tmp_path / "a/su" / path.name)
    with pytest.raises(FedcrcError, match="flipped"):
        counts(tmp_path)


def test_one_case_at_two_sites_is_refused_under_any_name_or_format(tmp_path):
    write_sites(tmp_path, {"a": 3, "b": 3})
    for folder in ("masks", "unet"):
        array = np.load(tmp_path / "a" / folder / "patient0x1.npy")
        save(tmp_path / "b" / folder / "copy.npy", np.asfortranarray(array.astype(np.float64)))
    with pytest.raises(FedcrcError, match="same case, at the sites a, b"):
        counts(tmp_path)


def test_a_label_that_no_mask_holds_is_refused(tmp_path):
    write_sites(tmp_path, {"a": 3})
    with pytest.raises(FedcrcError, match="No mask holds the label 4"):
        counts(tmp_path, labels=("1", "4"))


def test_a_site_with_only_empty_masks_is_named(tmp_path):
    write_sites(tmp_path, {"a": 3})
    values, mask = blob(np.random.default_rng(5))
    save(tmp_path / "b/unet/x.npy", values)
    save(tmp_path / "b/masks/x.npy", mask & False)
    with pytest.raises(FedcrcError, match="Every mask of site b is empty"):
        counts(tmp_path)


def test_margins_need_one_unit_across_sites(tmp_path):
    write_sites(tmp_path, {"a": 3}, shape=(16, 16, 18))
    write_sites(tmp_path, {"b": 3}, ".nii.gz", seed=1, shape=(16, 16, 18))
    with pytest.raises(FedcrcError, match=r"diagonal at a; mm at b.*sets.unit=diagonal"):
        counts(tmp_path)
    assert len(counts(tmp_path, Scoring(Sets("margin", "diagonal")))) == 3
