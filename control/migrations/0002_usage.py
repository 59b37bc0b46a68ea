from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("control", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Digest",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("data", models.JSONField()),
                ("at", models.DateTimeField()),
            ],
        ),
    ]
