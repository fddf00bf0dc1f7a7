"""Gathers the samples of every spelling."""

from collections import defaultdict

from catalog_generator import distributions, own_functions, own_modules, torch_samples
from catalog_generator.samples import Source


def sources_by_spelling() -> dict[str, list[Source]]:
    sources = defaultdict(list)
    for name, source in torch_samples.sources():
        sources[name].append(source)
    for name, source in [
        *own_functions.sources(set(sources)),
        *own_modules.sources(),
        *distributions.sources(),
    ]:
        sources[name].append(source)
    return dict(sorted(sources.items()))
