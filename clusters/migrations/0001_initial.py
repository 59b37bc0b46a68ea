import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Cluster",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=63, unique=True)),
                ("submitter", models.TextField()),
                (
                    "settings",
                    models.JSONField(help_text="Its entry in the clusters file. It may hold secrets."),
                ),
                ("position", models.IntegerField(default=0)),
                (
                    "active",
                    models.BooleanField(
                        default=True, help_text="A removed cluster stays, for its jobs' history."
                    ),
                ),
                ("simulated", models.BooleanField(default=False)),
                (
                    "machine",
                    models.TextField(default="", help_text="Set if every task runs on this one machine."),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("unknown", "Unknown"),
                            ("up", "Up"),
                            ("down", "Down"),
                            ("broken", "Broken"),
                        ],
                        default="unknown",
                        max_length=16,
                    ),
                ),
                ("fault", models.TextField(default="")),
                ("observed_at", models.DateTimeField(null=True)),
                (
                    "revision",
                    models.BigIntegerField(
                        default=0, help_text="Rises whenever a plan for it would go stale."
                    ),
                ),
                (
                    "orphans",
                    models.JSONField(
                        default=list, help_text="Keys on the back end that no open attempt has."
                    ),
                ),
            ],
            options={
                "ordering": ["position", "pk"],
            },
        ),
        migrations.CreateModel(
            name="Node",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField()),
                ("position", models.IntegerField(default=0)),
                (
                    "capacity",
                    models.JSONField(help_text="Millicores and bytes. Devices are rows of their own."),
                ),
                ("labels", models.JSONField(default=dict)),
                ("up", models.BooleanField(default=True)),
                ("note", models.TextField(default="")),
                ("present", models.BooleanField(default=True)),
                (
                    "cluster",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="nodes",
                        to="clusters.cluster",
                    ),
                ),
            ],
            options={
                "ordering": ["position", "pk"],
            },
        ),
        migrations.CreateModel(
            name="Device",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.TextField()),
                ("address", models.TextField()),
                ("position", models.IntegerField(default=0)),
                ("model", models.TextField(default="")),
                ("declared", models.BooleanField(default=False)),
                ("external_user", models.TextField(default="")),
                ("present", models.BooleanField(default=True)),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="devices",
                        to="clusters.node",
                    ),
                ),
            ],
            options={
                "ordering": ["position", "pk"],
            },
        ),
        migrations.AddConstraint(
            model_name="node",
            constraint=models.UniqueConstraint(fields=("cluster", "name"), name="one_node_of_a_name"),
        ),
        migrations.AddConstraint(
            model_name="device",
            constraint=models.UniqueConstraint(
                fields=("node", "kind", "address"), name="one_device_at_an_address"
            ),
        ),
    ]
