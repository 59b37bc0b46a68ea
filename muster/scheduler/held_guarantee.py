"""A queue's guarantee that a pass holds for one waiting gang, and the jobs that it keeps waiting."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from math import inf

from muster.scheduler.active_reservation import SHORT_JOB
from muster.scheduler.model.node_capacity import DeviceGroup
from muster.scheduler.model.snapshot import Job, Request
from muster.scheduler.placement.gpu_variants import Variant


@dataclass(frozen=True, eq=False)
class HeldGuarantee:
    queue: str
    request: Request
    job: Job
    device_groups: Set[DeviceGroup]
    """All that the gang could use."""
    ready_in: float
    """The seconds until the jobs in its way will have left. Infinite if one has no time limit."""
    families_ahead: Set[str]

    def stops(self, request: Request, job: Job, variant: Variant) -> bool:
        """For a job behind the gang, with the same nearest guarantee. A short one is backfilled."""
        if request.cluster != self.request.cluster or self.device_groups.isdisjoint(variant.device_groups):
            return False
        if self.ready_in == inf:
            return job.time_limit is None or job.time_limit > SHORT_JOB
        return job.span > self.ready_in


def not_held(
    held: HeldGuarantee | None, request: Request, job: Job, variants: Sequence[Variant]
) -> Sequence[Variant]:
    return [variant for variant in variants if not held.stops(request, job, variant)] if held else variants
