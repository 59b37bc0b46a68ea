"""Jobs, with their classes, sweeps, dependencies, reservations and events."""

import json
from functools import cached_property, lru_cache
from typing import Any

from django.db import models
from django.utils import timezone

from accounts.models import User
from clusters.models import Cluster
from jobs.models.upload import Upload
from jobs.states import Gate, ReleaseCause, State, Until
from muster.specs.job import DEFAULT_GRACE, JobSpec
from muster.specs.launch import Home
from muster.specs.quantities import Resources, gang_total
from queues.models import Queue
from store import TrackedModel


@lru_cache(maxsize=64)
def _spec_of(document: str) -> JobSpec:
    """Cached: each step of a job reads its row anew, and parsing costs more than the rest of the step."""
    return JobSpec.parse(json.loads(document))


class JobClass(TrackedModel):
    """Jobs that the scheduler cannot tell apart. They wait for the same reasons, which are stored once."""

    digest = models.CharField(max_length=64, unique=True)
    owner = models.ForeignKey(User, models.PROTECT, related_name="+")
    queue = models.ForeignKey(Queue, models.PROTECT, related_name="+")
    cluster = models.ForeignKey(Cluster, models.PROTECT, related_name="+")
    priority = models.IntegerField()
    admin_priority = models.BooleanField(default=False, help_text="An admin of the queue set the priority.")
    roles = models.JSONField(help_text="The name, replicas, task size, GPU models and rules of each.")
    preemption = models.CharField(max_length=16, default="borrowed")
    within = models.TextField(default="")
    blockers = models.JSONField(null=True, help_text="Null unless jobs waited after the last pass.")

    class Meta:
        indexes = [
            models.Index(fields=["id"], condition=models.Q(blockers__isnull=False), name="blocked_classes")
        ]

    def __str__(self) -> str:
        return self.digest

    @property
    def task_count(self) -> int:
        return sum(role["replicas"] for role in self.roles)

    @property
    def ask(self) -> Resources:
        return gang_total((role["replicas"], role["size"]) for role in self.roles)

    @property
    def nodes(self) -> list[str]:
        """The only nodes that its jobs may use. Empty if they may use any."""
        return list(self.roles[0].get("nodes", ()))

    @property
    def elastic_role(self) -> dict[str, Any] | None:
        return next((role for role in self.roles if "max_replicas" in role), None)

    def with_tasks(self, count: int | None) -> "JobClass":
        """For an elastic class, an unsaved copy with this many tasks in all. Else, or for None, itself."""
        if not count or not (elastic := self.elastic_role):
            return self
        sized = elastic | {"replicas": elastic["replicas"] + count - self.task_count}
        return JobClass(roles=[sized if role is elastic else role for role in self.roles])


class Sweep(models.Model):
    """The jobs that one document made, one for each of its points, and their reruns."""

    name = models.TextField()
    owner = models.ForeignKey(User, models.PROTECT, related_name="+")
    max_parallel = models.IntegerField(null=True)
    max_total_retries = models.IntegerField(null=True)
    retries_used = models.IntegerField(default=0, help_text="Counted only against max_total_retries.")
    max_failed_jobs = models.IntegerField(null=True)
    watched = models.BooleanField(
        default=False, db_index=True, help_text="It has max_failed_jobs, and may have unfinished jobs."
    )
    submitted_at = models.DateTimeField(default=timezone.now)
    in_place = models.BooleanField(default=False)
    sealed_in_place = models.TextField(
        default="", help_text="The caller's variables, for a while, for reruns."
    )

    def __str__(self) -> str:
        return f"sweep {self.pk} ({self.name})"


class Job(TrackedModel):
    name = models.TextField()
    owner = models.ForeignKey(User, models.PROTECT, related_name="jobs")
    queue = models.ForeignKey(Queue, models.PROTECT, related_name="jobs")
    cluster = models.ForeignKey(Cluster, models.PROTECT, related_name="jobs")
    simulated = models.BooleanField(default=False, help_text="As its cluster was, which may change later.")
    job_class = models.ForeignKey(JobClass, models.PROTECT, related_name="jobs")
    document = models.JSONField()
    details = models.JSONField(default=dict, help_text="What its submitter settled when it was accepted.")
    notes = models.JSONField(default=list)
    # A workload's job has it until the workload ends by itself. A finished job with it keeps that suspended.
    arrival = models.TextField(default="", help_text="Its id on its back end, if it was declared there.")
    workload = models.JSONField(
        null=True,
        help_text="For a workload's job: a `replies.Workload`, its `id`, and what it last `asked` for.",
    )
    state = models.CharField(max_length=16, choices=State)
    reason = models.TextField(default="")
    private_reason = models.TextField(default="", help_text="The reason with its error text, if it has any.")
    exit_code = models.IntegerField(null=True)
    submitted_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    attempt_count = models.IntegerField(default=0)
    retries_used = models.IntegerField(default=0)
    setbacks = models.IntegerField(default=0, help_text="Short-lived attempts in a row.")
    not_before = models.DateTimeField(null=True)
    avoid_nodes = models.JSONField(default=list)
    time_limit = models.FloatField(null=True, help_text="From the document, which a pass does not read.")
    grace = models.FloatField(default=DEFAULT_GRACE, help_text="From the document.")
    interrupted = models.BooleanField(
        default=False, help_text="Its last attempt was preempted, or lost a node."
    )
    held_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    reserves_after = models.DateTimeField(null=True, help_text="After a gang timeout, others have a turn.")
    idle_since = models.DateTimeField(null=True, help_text="Set while it is flagged as idle.")
    stoppable_at = models.DateTimeField(null=True, help_text="When the flag's notice ends.")
    upload = models.ForeignKey(Upload, models.SET_NULL, null=True, related_name="jobs")
    sweep = models.ForeignKey(Sweep, models.PROTECT, null=True, related_name="jobs")
    point = models.JSONField(default=dict, help_text="Its values of its sweep's variables.")
    superseded = models.BooleanField(default=False, help_text="A later job reruns its point.")
    gate = models.CharField(
        max_length=16, choices=Gate, default="", help_text="Why it is not yet offered to the scheduler."
    )
    grows_from = models.DateTimeField(null=True, help_text="From then, its cluster is asked for nodes.")
    queued_at = models.DateTimeField(
        null=True, help_text="Its age counts from then, and not from its submit."
    )
    resizes = models.IntegerField(null=True, help_text="How often an elastic job was stopped to be resized.")
    resumes_until = models.DateTimeField(null=True, help_text="After a resize, it goes first until then.")
    resumes_on = models.JSONField(null=True, help_text="After a resize, the node of each task that it had.")
    could_grow_since = models.DateTimeField(null=True, help_text="Since then, much more room has been idle.")
    placed_tasks = models.IntegerField(
        null=True, help_text="How many its attempt began with. Null while it waits."
    )

    class Meta:
        indexes = [
            models.Index(fields=["grows_from"], condition=models.Q(grows_from__isnull=False), name="growing"),
            models.Index(fields=["not_before"], condition=models.Q(not_before__isnull=False), name="put_off"),
            models.Index(fields=["state", "job_class", "id"], name="jobs_by_state"),
            models.Index(fields=["state", "id"], name="newest_in_a_state"),
            models.Index(fields=["gate", "sweep", "id"], condition=~models.Q(gate=""), name="gated_jobs"),
            models.Index(fields=["name"], name="job_names"),
            models.Index(fields=["id"], condition=models.Q(idle_since__isnull=False), name="idle_jobs"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["cluster", "arrival"], condition=~models.Q(arrival=""), name="one_job_for_an_arrival"
            )
        ]

    def __str__(self) -> str:
        return f"job {self.pk} ({self.name})"

    @cached_property
    def spec(self) -> JobSpec:
        return _spec_of(json.dumps(self.document))

    @property
    def sized_class(self) -> JobClass:
        """For its task count and resources: those of its latest attempt or, while it waits, the least."""
        return self.job_class.with_tasks(self.placed_tasks)

    @property
    def home(self) -> Home:
        """A rerun that continues in an earlier job's outputs has that job's folder."""
        rerun = getattr(self, "rerun", None)
        first, earlier = (rerun.home, rerun.earlier_attempts) if rerun and rerun.home else (self, 0)
        label = f"{first.pk}-{first.submitted_at:%Y%m%d-%H%M%S}"
        return Home(job_id=first.pk, label=label, account=self.owner.unix, earlier_attempts=earlier)

    def set_spec(self, spec: JobSpec) -> None:
        self.spec, self.document = spec, spec.as_data()
        self.time_limit, self.grace = spec.time_limit, spec.grace


class Rerun(models.Model):
    """Marks a job that was made from a finished one."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="rerun")
    of = models.ForeignKey(Job, models.PROTECT, related_name="+")
    home = models.ForeignKey(
        Job,
        models.PROTECT,
        null=True,
        related_name="+",
        help_text="Whose folder it has. Null if it is fresh.",
    )
    earlier_attempts = models.IntegerField(
        default=0, help_text="Of all the jobs that had that folder before."
    )

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["of"], condition=models.Q(home__isnull=False), name="one_rerun_gets_the_outputs"
            )
        ]

    def __str__(self) -> str:
        return f"job {self.job_id}, a rerun of job {self.of_id}"


class Dependency(models.Model):
    """A job's wait for an earlier one. It is removed once the earlier one has finished."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="dependencies")
    on = models.ForeignKey(Job, models.PROTECT, related_name="+")
    until = models.CharField(max_length=16, choices=Until, default=Until.SUCCESS)

    def __str__(self) -> str:
        return f"job {self.job_id} after job {self.on_id}"


class Reservation(models.Model):
    """The placeholders of a job that is `reserving`, as the last pass left them."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="reservation")
    since = models.DateTimeField()
    position = models.BigIntegerField(help_text="In the order in which reservations were granted.")
    queue = models.TextField(
        default="", help_text="If it holds only quota: the highest queue in which it does."
    )
    nodes = models.JSONField(help_text="For each role, the node of each placeholder.")
    shares = models.JSONField(default=list, help_text="Each placeholder's node, CPU, memory and devices.")
    pools = models.JSONField(help_text="The kind and model of the devices in which it has the turn.")
    claim = models.BooleanField(default=False, help_text="Jobs are being stopped for it.")
    awaits = models.JSONField(help_text="The ids of the jobs in its way.")
    ready_at = models.DateTimeField(null=True)
    held = models.IntegerField(help_text="How many placeholders have their room.")
    blockers = models.JSONField()

    def __str__(self) -> str:
        return f"the reservation of job {self.pk}"

    @property
    def node_names(self) -> list[str]:
        return sorted({node for nodes in self.nodes.values() for node in nodes})


class CallerEnvironment(models.Model):
    """What a job that runs in place takes from its caller, until the job ends."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    sealed = models.TextField(help_text="The `env` and `process` of its `in_place`.")

    def __str__(self) -> str:
        return f"the environment of job {self.pk}"


class Caller(models.Model):
    """Marks a job that had its caller's variables. It outlasts them, so that a rerun asks for new ones."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    uploaded_from = models.TextField(default="", help_text="Empty unless the job ran in a copy.")

    def __str__(self) -> str:
        return f"the caller of job {self.pk}"


class Submission(models.Model):
    """What a request with an Idempotency-Key created."""

    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    key = models.TextField()
    digest = models.CharField(max_length=64)
    job_ids = models.JSONField()
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "key"], name="one_submission_for_a_key")]

    def __str__(self) -> str:
        return self.key


class Event(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    kind = models.CharField(max_length=32)
    cause = models.CharField(max_length=16, choices=ReleaseCause, default="")
    actor = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    from_state = models.CharField(max_length=16)
    to_state = models.CharField(max_length=16)
    message = models.TextField()
    private_message = models.TextField(default="")

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.message
