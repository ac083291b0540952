"""Labels a sweep's configurations. Results average the runs whose labels differ only in seeds."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import is_dataclass, replace
from itertools import chain
from typing import Any

from fedcrc.data.partitions import Partition
from fedcrc.errors import listed
from fedcrc.federation.configurations import SEED_KEYS
from fedcrc.validation import plain
from fedcrc.workflows.settings import Settings


def label_differences(configurations: Sequence[Settings]) -> list[Settings]:
    """Label each configuration with the values in which they differ, under a command's keys."""
    flattened = [_flatten_settings(settings) for settings in configurations]
    site_lists: dict[Hashable, list[Hashable]] = defaultdict(list)  # by site and model names
    distinct_values = defaultdict(set)
    for settings, values in zip(configurations, flattened, strict=True):
        if isinstance(settings.sites, tuple):
            models = (part.inputs.models for site in settings.sites for part in site.parts.values())
            values["data.model"] = listed(dict.fromkeys(chain.from_iterable(models)))
            namesakes = site_lists[values["data"], values["data.model"]]
            if settings.sites not in namesakes:
                namesakes.append(settings.sites)
            if index := namesakes.index(settings.sites):
                values["data"] += f" ({index + 1})"
        for key, value in values.items():  # options are compared within one strategy
            strategy = key.startswith("strategy.") and settings.strategy.name
            distinct_values[key, strategy].add(repr(value))
    varied_keys = {key for (key, _), values in distinct_values.items() if len(values) > 1}
    return [
        replace(
            settings, swept={k: v for k, v in values.items() if k in varied_keys} | settings.swept
        )
        for settings, values in zip(configurations, flattened, strict=True)
    ]


def separate_rows(configurations: Sequence[Settings]) -> list[Settings]:
    """Drop repeated configurations, and label apart those that differ under equal labels."""
    variant_indices, unique = _index_variants(configurations)
    if any(variant_indices):
        variant_indices, unique = _index_variants(label_differences(unique))
    if not any(variant_indices):
        return unique
    return [  # they differ in what no label shows, such as the code of a loss
        replace(settings, swept=settings.swept | {"variant": index + 1})
        for settings, index in zip(unique, variant_indices, strict=True)
    ]


def _index_variants(configurations: Sequence[Settings]) -> tuple[list[int], list[Settings]]:
    """Return each configuration's index among those with its labels, and those configurations.

    A repeat of an earlier one is left out, since it would count the same draw twice.
    """
    variants: dict[str, dict[Hashable, int]] = defaultdict(dict)
    unique: dict[Hashable, tuple[int, Settings]] = {}
    for settings in configurations:
        values = _flatten_settings(settings)
        seeds = tuple(values.pop(key, None) for key in SEED_KEYS)
        identity: tuple[object, ...] = (
            repr((values, settings.dial)),
            settings.sites if isinstance(settings.sites, tuple) else None,
            type(settings.strategy),
            tuple(id(aim.loss.function) for aim in settings.aims.values()),
        )
        labels = repr(
            [
                {key: value for key, value in settings.labels(name).items() if key not in SEED_KEYS}
                for name in settings.aims
            ]
        )
        index = variants[labels].setdefault(identity, len(variants[labels]))
        unique.setdefault((labels, identity, seeds), (index, settings))
    return [index for index, _ in unique.values()], [settings for _, settings in unique.values()]


def _flatten_settings(settings: Settings) -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for key, value in vars(settings).items():
        group = "data" if key == "sites" else key
        if isinstance(value, Partition):
            options = {k: v for k, v in vars(value).items() if k != "options"} | value.options
            flattened |= {
                f"{group}.{k}".removesuffix(".name"): getattr(v, "__name__", v)
                for k, v in options.items()
            }
        elif is_dataclass(value):
            flattened |= {f"{group}.{k}".removesuffix(".name"): v for k, v in plain(value).items()}
        elif key == "structures":
            flattened |= {
                f"{key}.{name}.{k}": str(v)
                for name, structure in value.items()
                for k, v in vars(structure).items()
                if v is not None
            }
        elif key not in ("swept", "typed", "dial"):
            is_site_list = key == "sites" and value
            flattened[group] = listed(site.name for site in value) if is_site_list else value
    return flattened
