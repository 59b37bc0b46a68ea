from django.db import models

from clusters.history import History
from jobs.models.attempt import Attempt, Task


class TaskHistory(History):
    task = models.OneToOneField(Task, models.CASCADE, primary_key=True, related_name="history")

    def __str__(self) -> str:
        return f"the history of task {self.pk}"


class AttemptHistory(History):
    """Over all its tasks. An attempt of one task has none."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, primary_key=True, related_name="history")

    def __str__(self) -> str:
        return f"the history of attempt {self.pk}"
