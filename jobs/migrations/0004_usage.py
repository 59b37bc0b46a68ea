import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("clusters", "0003_usage"),
        ("jobs", "0003_fill_in_and_guard"),
        ("queues", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="AttemptHistory",
            fields=[
                ("start", models.FloatField(null=True)),
                ("step", models.FloatField(null=True)),
                (
                    "means",
                    models.JSONField(
                        default=dict, help_text="For each measure, its mean in each step, or null."
                    ),
                ),
                (
                    "counts",
                    models.JSONField(
                        default=dict, help_text="How many readings each measure's last step has had."
                    ),
                ),
                ("latest", models.JSONField(default=dict)),
                ("at", models.DateTimeField(db_index=True, null=True)),
                (
                    "fresh_until",
                    models.DateTimeField(help_text="After that, `latest` is not shown.", null=True),
                ),
                (
                    "attempt",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="history",
                        serialize=False,
                        to="jobs.attempt",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="TaskHistory",
            fields=[
                ("start", models.FloatField(null=True)),
                ("step", models.FloatField(null=True)),
                (
                    "means",
                    models.JSONField(
                        default=dict, help_text="For each measure, its mean in each step, or null."
                    ),
                ),
                (
                    "counts",
                    models.JSONField(
                        default=dict, help_text="How many readings each measure's last step has had."
                    ),
                ),
                ("latest", models.JSONField(default=dict)),
                ("at", models.DateTimeField(db_index=True, null=True)),
                (
                    "fresh_until",
                    models.DateTimeField(help_text="After that, `latest` is not shown.", null=True),
                ),
                (
                    "task",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="history",
                        serialize=False,
                        to="jobs.task",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="attempt",
            name="idle_since",
            field=models.DateTimeField(help_text="Every reading since has shown its GPUs idle.", null=True),
        ),
        migrations.AddField(
            model_name="attempt",
            name="idle_until",
            field=models.DateTimeField(help_text="When the last such reading goes stale.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="idle_since",
            field=models.DateTimeField(help_text="Set while it is flagged as idle.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="stoppable_at",
            field=models.DateTimeField(help_text="When the flag's notice ends.", null=True),
        ),
        migrations.AddField(
            model_name="usage",
            name="busy",
            field=models.FloatField(default=0, help_text="The measured part, times the utilization."),
        ),
        migrations.AddField(
            model_name="usage",
            name="measured",
            field=models.FloatField(
                default=0, help_text="The part of it that had readings, entered as they come."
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
                    ("idle", "Idle"),
                ],
                default="",
                max_length=16,
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("released_at", None)), fields=["node"], name="live_on_a_node"
            ),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("device__isnull", False), ("released_at", None)),
                fields=["job", "resource", "amount", "taken_at", "device", "released_at"],
                name="live_devices",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["state", "id"], name="newest_in_a_state"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["name"], name="job_names"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("idle_since__isnull", False)), fields=["id"], name="idle_jobs"
            ),
        ),
    ]
