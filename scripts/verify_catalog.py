"""Measures how often the catalog is right about calls that its generator has not seen.

The calls are torch's `reference_inputs`, a larger set than the `sample_inputs` that the data are made from,
and samples that the generator passed over.
"""

import argparse
import random
import sys
import warnings
from collections import Counter

import torch
from catalog_generator import eager, torch_samples, trials
from catalog_generator.listener import probing
from catalog_generator.samples import Sample, Source
from catalog_generator.selection import Selection, Subject, usable_samples
from catalog_generator.sources import sources_by_spelling
from catalog_generator.survey import trials_of

from pytest_vmapguard import catalog
from pytest_vmapguard.catalog import Spelling, Stack
from pytest_vmapguard.catalog.loops import loops_of

CALLS_PER_SPELLING = 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses the calls")
    rng = random.Random(parser.parse_args().seed)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    data = catalog.load(torch.__version__)
    references = dict(torch_samples.reference_sources())
    counts: Counter[tuple[Stack, bool, bool]] = Counter()
    with probing(loops_of(data.version)):
        for name, sources in sources_by_spelling().items():
            if spelling := data.spelling(name):
                unseen = unseen_samples(name, sources, references.get(name))
                for sample in rng.sample(unseen, min(len(unseen), CALLS_PER_SPELLING)):
                    counts.update(judge(spelling, sample, rng))

    print(f"{'stack':<16}{'calls':>7}{'with an effect':>16}{'predicted':>11}{'false alarms':>14}")
    for stack in Stack:
        hits, misses = counts[stack, True, True], counts[stack, False, True]
        alarms, quiet = counts[stack, True, False], counts[stack, False, False]
        print(
            f"{stack.value:<16}{hits + misses + alarms + quiet:>7}{hits + misses:>16}{hits:>11}{alarms:>14}"
        )
    return 0


def unseen_samples(name: str, sources: list[Source], reference: Source | None) -> list[Sample]:
    seen = {outline(subject.sample) for subject in Selection(name, sources).subjects}
    offered = [sample for source in filter(None, [*sources, reference]) for sample in usable_samples(source)]
    return list({outline(sample): sample for sample in offered if outline(sample) not in seen}.values())


def outline(sample: Sample) -> str:
    """Samples that differ only in their tensors' values count as the same."""
    return repr(
        [sample.training, trials.map_tensors(lambda tensor: tensor.shape, list(sample.operands.items()))]
    )


def judge(spelling: Spelling, sample: Sample, rng: random.Random) -> list[tuple[Stack, bool, bool]]:
    """For one trial under each stack: whether an effect was predicted, and whether there was one."""
    subject = Subject(sample, eager.baseline_of(sample), thorough=True)
    verdicts = []
    for stack in Stack:
        trial = rng.choice(trials_of(subject, stack))
        record = trials.run(trial)
        if record is not None and record.finished:
            predicted = spelling.predict(stack, trial.call())
            if predicted and not record.effects:
                print(f"false alarm: {spelling.name} under {stack.value}: {predicted[0]}", file=sys.stderr)
            verdicts.append((stack, bool(predicted), bool(record.effects)))
    return verdicts


if __name__ == "__main__":
    sys.exit(main())
