"""Accepting jobs: all that one request holds, or none."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from django.conf import settings
from django.db import transaction

import bus
from accounts.models import User
from control.admission import Admission, Admitted
from jobs.access import all_jobs
from jobs.models import Job, JobClass, PrivateEnvironment, Submission
from jobs.states import NEW, Move
from jobs.transitions import Reason, transition
from muster.specs.errors import Conflict, Malformed, Refusal, TooLarge
from muster.specs.limits import how_to_raise
from queues.models import Revision

LONGEST_KEY = 255


def submit(data: Any, owner: User, *, idempotency_key: str | None = None) -> list[Job]:
    """`data` is a job document, or a list of them."""
    if idempotency_key and (len(idempotency_key) > LONGEST_KEY or not idempotency_key.isprintable()):
        raise Malformed.at("Idempotency-Key", f"Use at most {LONGEST_KEY} printable characters.")
    digest = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
    # A repeat gets its jobs even if they would no longer be accepted.
    while not (jobs := _submitted_before(owner, idempotency_key, digest)):
        admission = Admission(owner)
        admitted = _admit_all(admission, data)
        with transaction.atomic():
            tree_changed = Revision.current() != admission.world.tree.revision
            if tree_changed or _submitted_before(owner, idempotency_key, digest):
                continue
            jobs = _store(admitted, owner)
            if idempotency_key:
                ids = [job.pk for job in jobs]
                Submission.objects.create(owner=owner, key=idempotency_key, digest=digest, job_ids=ids)
            bus.nudge(bus.Work.SCHEDULE)
            break
    return jobs


def _submitted_before(owner: User, key: str | None, digest: str) -> list[Job]:
    if not key or not (earlier := Submission.objects.filter(owner=owner, key=key).first()):
        return []
    if earlier.digest != digest:
        message = f"This key already submitted job {earlier.job_ids[0]}, from a different document."
        raise Conflict.at("Idempotency-Key", f"{message} Use a new key for a new job.")
    return list(all_jobs().filter(pk__in=earlier.job_ids).order_by("pk"))


def _admit_all(admission: Admission, data: Any) -> list[Admitted]:
    if not isinstance(data, list):
        return [admission.admit(data)]
    if not data:
        raise Malformed.at("", "The list is empty. Send at least one job.")
    if len(data) > (most := settings.MUSTER_LIMITS.jobs_per_request):
        message = f"The list has {len(data):,} jobs, and the most in one request is {most:,}."
        raise TooLarge.at("", f"{message} {how_to_raise('jobs_per_request')}")
    admitted = []
    for position, document in enumerate(data):
        try:
            admitted.append(admission.admit(document))
        except Refusal as refusal:
            raise refusal.under(f"[{position}]") from None
    return admitted


def _store(admitted: Sequence[Admitted], owner: User) -> list[Job]:
    classes = {one.job_class.digest: one.job_class for one in admitted}
    JobClass.objects.bulk_create(classes.values(), ignore_conflicts=True)
    saved = JobClass.objects.in_bulk(classes, field_name="digest")
    jobs = []
    for one in admitted:
        job = Job(
            name=one.spec.name,
            owner=owner,
            queue=one.job_class.queue,
            cluster=one.job_class.cluster,
            job_class=saved[one.job_class.digest],
            document=one.spec.as_data(),
            notes=one.notes,
            state=NEW,
        )
        transition(job, Move.SUBMIT, Reason(f"Submitted to {job.queue.path}."), actor=owner)
        if one.private_env is not None:
            PrivateEnvironment.objects.create(job=job, variables=one.private_env)
        jobs.append(job)
    return jobs
