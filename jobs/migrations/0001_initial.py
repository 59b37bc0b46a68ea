import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("clusters", "0001_initial"),
        ("queues", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField()),
                ("document", models.JSONField()),
                ("notes", models.JSONField(default=list)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("reserving", "Reserving"),
                            ("starting", "Starting"),
                            ("running", "Running"),
                            ("stopping", "Stopping"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=16,
                    ),
                ),
                ("reason", models.TextField(default="")),
                (
                    "private_reason",
                    models.TextField(default="", help_text="The reason with its error text, if it has any."),
                ),
                ("exit_code", models.IntegerField(null=True)),
                ("submitted_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("attempt_count", models.IntegerField(default=0)),
                ("retries_used", models.IntegerField(default=0)),
                ("setbacks", models.IntegerField(default=0, help_text="Short-lived attempts in a row.")),
                ("not_before", models.DateTimeField(null=True)),
                ("avoid_nodes", models.JSONField(default=list)),
                (
                    "cluster",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="jobs",
                        to="clusters.cluster",
                    ),
                ),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="jobs",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "queue",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="jobs", to="queues.queue"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Task",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("role", models.CharField(max_length=63)),
                ("index", models.IntegerField()),
                ("size", models.JSONField()),
                ("devices", models.JSONField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("starting", "Starting"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("stopped", "Stopped"),
                            ("lost", "Lost"),
                        ],
                        default="starting",
                        max_length=16,
                    ),
                ),
                (
                    "run",
                    models.IntegerField(
                        default=0, help_text="How many times it has been restarted in place."
                    ),
                ),
                ("started_at", models.DateTimeField(null=True)),
                ("exit_code", models.IntegerField(null=True)),
                (
                    "gone",
                    models.BooleanField(
                        default=False, help_text="The back end confirmed that nothing of it is left."
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="LogChunk",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.BigIntegerField()),
                ("end", models.BigIntegerField()),
                ("file", models.TextField()),
            ],
            options={
                "ordering": ["start"],
            },
        ),
        migrations.CreateModel(
            name="PrivateEnvironment",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="jobs.job",
                    ),
                ),
                ("variables", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("kind", models.CharField(max_length=32)),
                ("from_state", models.CharField(max_length=16)),
                ("to_state", models.CharField(max_length=16)),
                ("message", models.TextField()),
                ("private_message", models.TextField(default="")),
                (
                    "actor",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="events", to="jobs.job"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.IntegerField()),
                ("key", models.CharField(help_text="Its name on the back end.", max_length=63, unique=True)),
                ("placed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("launched_at", models.DateTimeField(null=True)),
                (
                    "started_at",
                    models.DateTimeField(help_text="When the last of its tasks started.", null=True),
                ),
                (
                    "deadline",
                    models.DateTimeField(help_text="To start by; once started, to end by.", null=True),
                ),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                            ("time_limit", "Time Limit"),
                            ("start_timeout", "Start Timeout"),
                            ("node_lost", "Node Lost"),
                        ],
                        default="",
                        max_length=16,
                    ),
                ),
                (
                    "next_move",
                    models.CharField(
                        choices=[
                            ("submitted", "Submit"),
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
                        max_length=16,
                    ),
                ),
                ("reason", models.TextField(default="")),
                ("private_reason", models.TextField(default="")),
                ("exit_code", models.IntegerField(null=True)),
                ("stop_after", models.DateTimeField(null=True)),
                ("stop_sent_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "due_at",
                    models.DateTimeField(
                        help_text="When the back end next has to be told something.", null=True
                    ),
                ),
                (
                    "claimed_until",
                    models.DateTimeField(help_text="Set while a worker is telling it.", null=True),
                ),
                ("cleaned", models.BooleanField(default=False, help_text="The back end has forgotten it.")),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="attempts", to="jobs.job"
                    ),
                ),
            ],
            options={
                "ordering": ["number"],
            },
        ),
        migrations.CreateModel(
            name="JobClass",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("priority", models.IntegerField()),
                ("roles", models.JSONField(help_text="The name, replicas and task size of each.")),
                (
                    "blockers",
                    models.JSONField(help_text="Null unless jobs waited after the last pass.", null=True),
                ),
                (
                    "cluster",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="clusters.cluster"
                    ),
                ),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "queue",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="queues.queue"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="job_class",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="jobs", to="jobs.jobclass"
            ),
        ),
        migrations.CreateModel(
            name="Log",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="log",
                        serialize=False,
                        to="jobs.task",
                    ),
                ),
                (
                    "source_cursor",
                    models.TextField(default="", help_text="How far the back end's copy has been read."),
                ),
                ("size", models.BigIntegerField(default=0)),
                (
                    "pending",
                    models.BinaryField(default=b"", help_text="The newest bytes, too few yet for a file."),
                ),
                ("done", models.BooleanField(default=False)),
            ],
        ),
        migrations.AddField(
            model_name="task",
            name="attempt",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="tasks", to="jobs.attempt"
            ),
        ),
        migrations.AddField(
            model_name="task",
            name="node",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to="clusters.node"
            ),
        ),
        migrations.CreateModel(
            name="Allocation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("resource", models.TextField()),
                ("amount", models.BigIntegerField()),
                ("taken_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("released_at", models.DateTimeField(null=True)),
                (
                    "device",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="clusters.device",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="clusters.node"
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="allocations", to="jobs.job"
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="allocations",
                        to="jobs.task",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Submission",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.TextField()),
                ("digest", models.CharField(max_length=64)),
                ("job_ids", models.JSONField()),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(
                condition=models.Q(("cleaned", False)), fields=["due_at"], name="open_attempts"
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(fields=("job", "number"), name="one_attempt_of_a_number"),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("finished_at", None)), fields=("job",), name="one_live_attempt"
            ),
        ),
        migrations.AddIndex(
            model_name="jobclass",
            index=models.Index(
                condition=models.Q(("blockers__isnull", False)), fields=["id"], name="blocked_classes"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["state", "job_class", "id"], name="jobs_by_state"),
        ),
        migrations.AddField(
            model_name="logchunk",
            name="log",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="chunks", to="jobs.log"
            ),
        ),
        migrations.AddIndex(
            model_name="log",
            index=models.Index(condition=models.Q(("done", False)), fields=["task"], name="open_logs"),
        ),
        migrations.AddConstraint(
            model_name="task",
            constraint=models.UniqueConstraint(
                fields=("attempt", "role", "index"), name="one_task_of_a_name"
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("released_at", None)), fields=["job"], name="live_allocations"
            ),
        ),
        migrations.AddConstraint(
            model_name="allocation",
            constraint=models.UniqueConstraint(
                condition=models.Q(("released_at", None)), fields=("device",), name="one_holder"
            ),
        ),
        migrations.AddConstraint(
            model_name="allocation",
            constraint=models.CheckConstraint(
                condition=models.Q(("device", None), ("amount", 1000), _connector="OR"), name="a_whole_device"
            ),
        ),
        migrations.AddConstraint(
            model_name="submission",
            constraint=models.UniqueConstraint(fields=("owner", "key"), name="one_submission_for_a_key"),
        ),
        migrations.AddConstraint(
            model_name="logchunk",
            constraint=models.UniqueConstraint(fields=("log", "start"), name="one_chunk_at_an_offset"),
        ),
    ]
