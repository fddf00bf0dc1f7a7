"""Gathers the samples of every spelling."""

from collections import defaultdict

from catalog_generator import distributions, own_samples, torch_samples
from catalog_generator.samples import Source


def sources_by_spelling() -> dict[str, list[Source]]:
    sources = defaultdict(list)
    for name, source in torch_samples.sources():
        sources[name].append(source)
    for name, source in [*own_samples.sources(set(sources)), *distributions.sources()]:
        sources[name].append(source)
    return dict(sorted(sources.items()))
