from django.db import models


class Lease(models.Model):
    """The right to do one kind of work, until it expires."""

    name = models.TextField(primary_key=True)
    epoch = models.BigIntegerField(default=0, help_text="Rises with each new holder.")
    expires_at = models.DateTimeField()
    wanted = models.BooleanField(default=False, help_text="Someone asked for it while it was held.")

    def __str__(self) -> str:
        return self.name
