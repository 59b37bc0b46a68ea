from jobs.models.attempt import Allocation, Attempt, Task
from jobs.models.job import Event, Job, JobClass, PrivateEnvironment, Reservation, Submission
from jobs.models.ledger import Usage
from jobs.models.log import Log, LogChunk
from jobs.models.readings import AttemptHistory, TaskHistory

__all__ = [
    "Allocation",
    "Attempt",
    "AttemptHistory",
    "Event",
    "Job",
    "JobClass",
    "Log",
    "LogChunk",
    "PrivateEnvironment",
    "Reservation",
    "Submission",
    "Task",
    "TaskHistory",
    "Usage",
]
