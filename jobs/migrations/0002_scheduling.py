import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("clusters", "0002_scheduling"),
        ("jobs", "0001_initial"),
        ("queues", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Reservation",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="reservation",
                        serialize=False,
                        to="jobs.job",
                    ),
                ),
                ("since", models.DateTimeField()),
                (
                    "position",
                    models.BigIntegerField(help_text="In the order in which reservations were granted."),
                ),
                (
                    "queue",
                    models.TextField(
                        default="", help_text="If it holds only quota: the highest queue in which it does."
                    ),
                ),
                ("nodes", models.JSONField(help_text="For each role, the node of each placeholder.")),
                (
                    "pools",
                    models.JSONField(help_text="The kind and model of the devices in which it has the turn."),
                ),
                ("claim", models.BooleanField(default=False, help_text="Jobs are being stopped for it.")),
                ("awaits", models.JSONField(help_text="The ids of the jobs in its way.")),
                ("ready_at", models.DateTimeField(null=True)),
                ("held", models.IntegerField(help_text="How many placeholders have their room.")),
                ("blockers", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            name="Usage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("day", models.DateField()),
                ("resource", models.TextField()),
                ("model", models.TextField(default="")),
                ("total", models.FloatField(default=0, help_text="The amount, times seconds.")),
                (
                    "faded",
                    models.FloatField(
                        default=0, help_text="What that still counts for at the end of the day."
                    ),
                ),
            ],
        ),
        migrations.RemoveConstraint(
            model_name="allocation",
            name="one_holder",
        ),
        migrations.RemoveConstraint(
            model_name="allocation",
            name="a_whole_device",
        ),
        migrations.AddField(
            model_name="attempt",
            name="hosts",
            field=models.JSONField(
                default=list, help_text="The jobs whose held room it was backfilled into."
            ),
        ),
        migrations.AddField(
            model_name="event",
            name="cause",
            field=models.CharField(
                choices=[
                    ("replaced", "Replaced"),
                    ("timed_out", "Timed Out"),
                    ("preempted", "Preempted"),
                    ("cancelled", "Cancelled"),
                ],
                default="",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="grace",
            field=models.FloatField(default=30, help_text="From the document."),
        ),
        migrations.AddField(
            model_name="job",
            name="held_by",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="interrupted",
            field=models.BooleanField(
                default=False, help_text="Its last attempt was preempted, or lost a node."
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="reserves_after",
            field=models.DateTimeField(help_text="After a gang timeout, others have a turn.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="time_limit",
            field=models.FloatField(help_text="From the document, which a pass does not read.", null=True),
        ),
        migrations.AddField(
            model_name="jobclass",
            name="preemption",
            field=models.CharField(default="borrowed", max_length=16),
        ),
        migrations.AddField(
            model_name="jobclass",
            name="within",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="task",
            name="written_off",
            field=models.BooleanField(default=False, help_text="Its node was lost before it was gone."),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="next_move",
            field=models.CharField(
                choices=[
                    ("submitted", "Submit"),
                    ("reserving", "Reserve"),
                    ("placeholders_released", "Give Way"),
                    ("placed", "Place"),
                    ("started", "Start"),
                    ("stopping", "Stop"),
                    ("requeued", "Requeue"),
                    ("succeeded", "Succeed"),
                    ("failed", "Fail"),
                    ("cancelled", "Cancel"),
                ],
                default="",
                help_text="Once its tasks are gone.",
                max_length=32,
            ),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="outcome",
            field=models.CharField(
                choices=[
                    ("succeeded", "Succeeded"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                    ("preempted", "Preempted"),
                    ("time_limit", "Time Limit"),
                    ("start_timeout", "Start Timeout"),
                    ("node_lost", "Node Lost"),
                ],
                default="",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="jobclass",
            name="roles",
            field=models.JSONField(help_text="The name, replicas, task size and GPU models of each."),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("released_at", None)), fields=["device", "amount"], name="device_holders"
            ),
        ),
        migrations.AddConstraint(
            model_name="allocation",
            constraint=models.CheckConstraint(
                condition=models.Q(("device", None), ("amount__range", (1, 1000)), _connector="OR"),
                name="at_most_a_whole_device",
            ),
        ),
        migrations.AddField(
            model_name="usage",
            name="owner",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddField(
            model_name="usage",
            name="queue",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to="queues.queue"
            ),
        ),
        migrations.AddConstraint(
            model_name="usage",
            constraint=models.UniqueConstraint(
                fields=("day", "queue", "owner", "resource", "model"), name="one_entry_a_day"
            ),
        ),
    ]
