"""Planning for clips (`pipeline.clips`): which output each follows, and the chain that its frames go through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...dataset_format.common.errors import PipelineError
from ..branching import Fork
from ..clips import ClipFollower, ClipOperation, reads_ranges
from .chains import Chain


def decodes_clips(chain: Chain) -> bool:
    return isinstance(chain.operations[0], ClipOperation) and not isinstance(chain.operations[0], ClipFollower)


def with_clip_leaders(chains: Sequence[Chain]) -> list[Chain]:
    """The chains, each with the output whose frames it follows."""
    return [chain._replace(clip_leader=_leader(chain, chains)) for chain in chains]


def _leader(chain: Chain, chains: Sequence[Chain]) -> Chain | None:
    decoder = chain.operations[0]
    if not isinstance(decoder, ClipOperation) or decoder.follow is False:
        return None
    clips = [other for other in chains if other.slot != chain.slot and _may_lead(other, chain)]
    found = [other for other in clips if decoder.follow in (True, other.name)]
    if len(found) == 1:
        leader = found[0]
        return leader._replace(clip_leader=_leader(leader, chains))
    place, name = f"{chain.source.storage.name}, field {chain.name!r}", type(decoder).__name__
    listed = ", ".join(repr(other.name) for other in clips)
    if found:
        raise PipelineError(f"{place} could follow any of {listed}. Name one: {name}(follow={found[0].name!r})")
    wanted = "a ClipDecoder" if decoder.follow is True else repr(decoder.follow)
    cure = ". Give one output follow=False, so that it chooses the frames" * (not clips and decoder._reads_field)
    raise PipelineError(
        f"{place} cannot follow {wanted}: the outputs that it could follow are {listed or 'none'}{cure}"
    )


def _may_lead(other: Chain, chain: Chain) -> bool:
    """Videos follow videos, arrays follow either, and descriptions follow anything. So no line runs in a circle."""
    own: Any = chain.operations[0]
    leader = other.operations[0]
    if not (isinstance(leader, ClipOperation) and leader._reads_field and _runs_decoder(other)):
        return False
    if decodes_clips(chain):
        return decodes_clips(other) and leader.follow is False
    return leader.follow is False or (own.follow is not True and (decodes_clips(other) or not own._reads_field))


def _runs_decoder(chain: Chain) -> bool:
    """False for an output that forks from another, which only lists that one's decoder."""
    return not any(isinstance(step, Fork) and step.branch == chain.name for step in chain.operations)


def fields_read_in_ranges(chains: Sequence[Chain]) -> set[int]:
    """The numbers of the fields of which only some frames are used, so that nothing needs their whole values."""
    whole = {chain.source.number for chain in chains if not reads_ranges(chain.operations[0], chain.source)}
    return {chain.source.number for chain in chains} - whole
