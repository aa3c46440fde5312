"""Planning `MixUp` and `CutMix`: one entry in the images' pipeline becomes a step there and one for the labels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from ...dataset_format.common.errors import PipelineError
from ..branching import Branching, Fork
from ..operation import Operation
from ..transforms.mixing import MixedLabels, Mixing
from .chains import Chain
from .step import Step


class MixingChoice(Mixing):
    """A `RandomChoice` or a `RandomApply` of mixings: it chooses once for each batch."""

    def __init__(self, options: Sequence[tuple[float, Mixing]]) -> None:
        targets = {option._target() for _, option in options}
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
    """`plan` for each chain. Labels are planned after their images, since a box's area depends on their size."""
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
    """The mixings that an operation chooses among, with their probabilities. Empty, if it is of another kind."""
    if not isinstance(operation, Branching):
        return [(1.0, operation)] if isinstance(operation, Mixing) else []
    branches = [(branch.probability, list(map(_options, branch.operations))) for branch in operation._branches()]
    if not any(any(children) for _, children in branches):
        return []
    if any(len(children) != 1 or not children[0] for _, children in branches):
        raise PipelineError("MixUp and CutMix work on whole batches, so each of its choices must be one of them alone")
    return [(chance * share, mixing) for chance, children in branches for share, mixing in children[0]]


def _mixings(chain: Chain) -> list[Mixing]:
    """Empty for an output that only starts from a copy of mixed images, since their labels suit it as they are."""
    forks = [n for n, step in enumerate(chain.operations) if isinstance(step, Fork) and step.branch == chain.name]
    mixes = any(isinstance(step, Mixing) for step in chain.operations[max(forks, default=0) :])
    return [step for step in chain.operations if isinstance(step, Mixing) and mixes]


def _images_of_labels(chains: Sequence[Chain]) -> dict[str, str]:
    """For each output of labels that is mixed, the name of the output that it is mixed with."""
    names, mixed_with = [chain.name for chain in chains], dict[str, str]()
    mixings = [(chain, step) for chain in chains for step in _mixings(chain)]
    for chain, mixing in mixings:
        labels = mixing._target().labels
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
    """Labels are mixed last, but before they leave for a device. What comes before a fork is not theirs alone."""
    from ..transforms.to_device import ToDevice

    added = [MixedLabels(step.operation) for step in image_steps if isinstance(step.operation, Mixing)]
    operations = list(chain.operations)
    start = max((n for n, operation in enumerate(operations) if isinstance(operation, Fork)), default=0)
    place = next((n for n in range(start, len(operations)) if isinstance(operations[n], ToDevice)), len(operations))
    return chain._replace(operations=[*operations[:place], *added, *operations[place:]])
