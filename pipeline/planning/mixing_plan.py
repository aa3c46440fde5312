"""Planning `MixUp` and `CutMix`. Users list them for the images only, so the planner adds a step for the labels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from ...dataset_format.common.errors import PipelineError
from ..branching import Branching, Fork
from ..operation import Operation
from ..transforms.mixing import MixedLabels, Mixing
from ..transforms.tensors import ToDevice
from .chains import Chain
from .clip_plan import with_clip_leaders
from .following import with_leaders
from .step import Step


class MixingChoice(Mixing, builtin="MixingChoice"):
    """Stands in for a `RandomChoice` or a `RandomApply` of `MixUp` and `CutMix`. It chooses once for each batch."""

    def __init__(self, options: Sequence[tuple[float, Mixing]]) -> None:
        targets = {option._label_options() for _, option in options}
        if len(targets) > 1:
            found = " and ".join(sorted(str(tuple(target)) for target in targets))
            raise PipelineError(f"its mixings must agree on labels, num_classes and label_smoothing, but have {found}")
        self._choices = options
        self.labels, self.num_classes, self.label_smoothing = targets.pop()

    def _options(self) -> Sequence[tuple[float, Mixing]]:
        return self._choices

    def _describe(self) -> str:
        return " or ".join(type(option).__name__ for _, option in self._choices)


def plan_with_mixing(chains: Sequence[Chain], plan: Callable[[Chain], list[Step]]) -> list[list[Step]]:
    """Call `plan` on each chain. Mixed labels come last, since `CutMix`'s weights depend on the images' size."""
    # Leaders are found again, since a decoder's `follow` may have been changed since the last epoch.
    chains = with_leaders(with_clip_leaders(chains))
    chains = [chain._replace(operations=[_paired(chain, step) for step in chain.operations]) for chain in chains]
    mixed_with = _images_of_labels(chains)
    planned = {chain.name: plan(chain) for chain in chains if chain.name not in mixed_with}
    for chain in chains:
        if chain.name in mixed_with:
            planned[chain.name] = plan(_with_mixed_labels(chain, planned[mixed_with[chain.name]]))
    return [planned[chain.name] for chain in chains]


def _error(chain: Chain, name: str, message: str) -> PipelineError:
    return PipelineError(f"{chain.source.storage.name}, field {chain.name!r}, {name}: {message}")


def _paired(chain: Chain, operation: Operation) -> Operation:
    """If the operation mixes images, a version of it that knows that its labels will be mixed too."""
    try:
        options = _options(operation)
        if not options:
            return operation
        mixing = copy.copy(operation) if isinstance(operation, Mixing) else MixingChoice(options)
    except PipelineError as error:
        raise _error(chain, type(operation).__name__, str(error)) from None
    mixing._is_paired = True
    return mixing


def _options(operation: Operation) -> list[tuple[float, Mixing]]:
    """The `MixUp` and `CutMix` that a random choice picks among, with probabilities. Empty for other operations."""
    if not isinstance(operation, Branching):
        return [(1.0, operation)] if isinstance(operation, Mixing) else []
    branches = [(branch.probability, list(map(_options, branch.operations))) for branch in operation._branches()]
    if not any(any(children) for _, children in branches):
        return []
    if any(len(children) != 1 or not children[0] for _, children in branches):
        raise PipelineError("MixUp and CutMix work on whole batches, so each of its choices must be one of them alone")
    return [(chance * share, mixing) for chance, children in branches for share, mixing in children[0]]


def _mixings(chain: Chain) -> list[Mixing]:
    """The `MixUp` and `CutMix` steps for which this output needs mixed labels.

    An output that only starts from a copy of mixed images has none, since their labels already suit it.
    """
    forks = [n for n, step in enumerate(chain.operations) if isinstance(step, Fork) and step.branch == chain.name]
    mixes = any(isinstance(step, Mixing) for step in chain.operations[max(forks, default=0) :])
    return [step for step in chain.operations if isinstance(step, Mixing) and mixes]


def _images_of_labels(chains: Sequence[Chain]) -> dict[str, str]:
    """For each output of labels that is mixed, the name of the output that it is mixed with."""
    names, mixed_with = [chain.name for chain in chains], dict[str, str]()
    mixings = [(chain, step) for chain in chains for step in _mixings(chain)]
    for chain, mixing in mixings:
        labels = mixing._label_options().labels
        if labels not in names:
            message = f"labels={labels!r} must name an output of the loader: one of {', '.join(map(repr, names))}"
        elif any(other.name == labels for other, _ in mixings):
            message = f"put it in the images' pipeline only, not in that of {labels!r}. It mixes the labels itself"
        elif (first := _mixings(chain)[0].labels) != labels:
            message = (
                f"the images are also mixed for {first!r}, and neither labels would know of the other's mixing. "
                "Give all mixings of one pipeline the same labels"
            )
        elif mixed_with.setdefault(labels, chain.name) != chain.name:
            message = (
                f"{labels!r} is already mixed to agree with {mixed_with[labels]!r}. "
                "Give this view labels of its own, from a second PipelineSpec"
            )
        else:
            continue
        raise _error(chain, mixing._describe(), message)
    return mixed_with


def _with_mixed_labels(chain: Chain, image_steps: Sequence[Step]) -> Chain:
    """The labels' chain with the steps that mix them.

    Those go at the end, but before `ToDevice`. They never go before a `Fork`, the place where another output branches
    off, since that output would get them too.
    """
    added = [MixedLabels(step.operation) for step in image_steps if isinstance(step.operation, Mixing)]
    operations = list(chain.operations)
    start = max((n for n, operation in enumerate(operations) if isinstance(operation, Fork)), default=0)
    place = next((n for n in range(start, len(operations)) if isinstance(operations[n], ToDevice)), len(operations))
    return chain._replace(operations=[*operations[:place], *added, *operations[place:]])
