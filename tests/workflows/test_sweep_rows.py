"""A row of a sweep averages independent draws of one configuration, and nothing else."""

import pytest

import fedcrc
from fedcrc.federation.configurations import compute_half_width
from fedcrc.report import style
from fedcrc.testing import example_cases, example_site


def create_sites(exponent):
    site = fedcrc.Site("north")
    for values, mask in example_cases(24):
        site.add(values**exponent, mask)
    return [site]


def test_sites_of_two_models_under_one_name_get_two_rows():
    site_lists = [create_sites(1), create_sites(4)]
    configurations = [fedcrc.Settings(sites, "local", 0.2) for sites in site_lists]
    expected = [
        fedcrc.simulate(sites, "local", 0.2).to_frame("configuration").stretch.item()
        for sites in site_lists
    ]
    for result in (
        fedcrc.sweep(site_lists, "local", 0.2),
        fedcrc.sweep(configurations=configurations),
    ):
        assert result.to_frame("configuration").stretch.tolist() == expected
    assert expected[0] != expected[1]


def test_a_repeated_seed_counts_once():
    sites = [example_site("north", 24)]
    actual, expected = (
        fedcrc.sweep(sites, "local", 0.2, seed=seeds).to_frame("configuration")
        for seeds in ([1, 2, 1, 2], [1, 2])
    )
    assert actual.equals(expected) and actual.repeats.item() == 2


def test_error_bars_are_student_t_intervals():
    assert compute_half_width([0, 2]) == pytest.approx(12.706, abs=1e-3)
    assert compute_half_width([1]) == 0


def test_a_strategy_has_one_style_in_every_figure():
    strategies = ["pooled", "local", "shrinkage", "hierarchical"]
    styles = dict(zip(strategies, style.get_series_styles(strategies, strategies), strict=True))
    subset = ["hierarchical", "local"]
    assert style.get_series_styles(subset, strategies) == [styles[name] for name in subset]
    assert len({look["color"] for look in styles.values()}) == len(strategies)


def test_rows_are_labelled_by_their_model_names():
    site_lists = [[fedcrc.Site("north", model=model)] for model in ("a", "b")]
    for (site,) in site_lists:
        for values, mask in example_cases(10):
            site.add(values, mask)
    rows = fedcrc.sweep(site_lists, "local", 0.3).to_frame("configuration")
    assert rows["data.model"].tolist() == ["a", "b"]
