import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("clusters", "0002_scheduling"),
    ]

    operations = [
        migrations.CreateModel(
            name="ClusterHistory",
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
                    "cluster",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="history",
                        serialize=False,
                        to="clusters.cluster",
                    ),
                ),
                (
                    "problems",
                    models.JSONField(default=list, help_text="Sources that the last round could not read."),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="NodeReading",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="reading",
                        serialize=False,
                        to="clusters.node",
                    ),
                ),
                ("devices", models.JSONField(help_text="By the device's id.")),
                ("at", models.DateTimeField()),
                ("fresh_until", models.DateTimeField()),
            ],
        ),
        migrations.AddField(
            model_name="device",
            name="cleared_fault",
            field=models.TextField(default="", help_text="Not counted again while it is still reported."),
        ),
        migrations.AddField(
            model_name="device",
            name="fault",
            field=models.TextField(default="", help_text="A fatal error. It stays until an admin clears it."),
        ),
        migrations.AddIndex(
            model_name="device",
            index=models.Index(
                condition=models.Q(("fault", ""), _negated=True), fields=["node"], name="faulty_devices"
            ),
        ),
    ]
