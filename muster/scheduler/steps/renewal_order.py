"""The order in which a pass renews the reservations of earlier passes."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from muster.scheduler.active_reservation import ActiveReservation
from muster.scheduler.model.snapshot import Job, Reservation, WaitingClass


def renewal_order(pair: tuple[WaitingClass, Job]) -> tuple[bool, int, int]:
    """Sort key: claims, then reservations of nodes, then those of quota from the top of the tree down.

    In this order, no job waits for a job that is behind it.
    """
    reservation = pair[1].reservation
    assert reservation is not None
    return not reservation.claim, reservation.queue.count("."), reservation.position


def with_positions(
    active: Mapping[int, ActiveReservation], earlier: Mapping[int, Reservation | None]
) -> dict[int, Reservation]:
    """Gives each reservation its position in the order of renewal.

    A new one goes last, and so does one that changed from quota to nodes or back.
    """
    positions = count(max((record.position for record in earlier.values() if record), default=0) + 1)
    numbered = {}
    for job_id, reservation in active.items():
        before = earlier.get(job_id)
        stays = before and bool(before.queue) == bool(reservation.record.queue)
        numbered[job_id] = replace(
            reservation.record, position=before.position if before and stays else next(positions)
        )
    return numbered
