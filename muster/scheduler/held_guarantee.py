"""A queue's guarantee that a pass holds for one waiting gang, and the jobs that it keeps waiting."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from muster.scheduler.active_reservation import ends_in_time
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
    now: float
    ready_at: float | None
    """When the jobs in its way will have left. None if one has no time limit."""
    families_ahead: Set[str]
    """Those that had a turn before the gang. No blocker names the hold to them."""

    def stops(self, request: Request, job: Job, variant: Variant) -> bool:
        """For a job behind the gang, with the same nearest guarantee. A short one is backfilled."""
        if request.cluster != self.request.cluster or self.device_groups.isdisjoint(variant.device_groups):
            return False
        return not ends_in_time(job, self.ready_at, self.now)


def not_held(
    held: HeldGuarantee | None, request: Request, job: Job, variants: Sequence[Variant]
) -> Sequence[Variant]:
    return [variant for variant in variants if not held.stops(request, job, variant)] if held else variants
