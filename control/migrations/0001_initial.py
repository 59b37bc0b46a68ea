from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("epoch", models.BigIntegerField(default=0, help_text="Rises with each new holder.")),
                ("expires_at", models.DateTimeField()),
                (
                    "wanted",
                    models.BooleanField(default=False, help_text="Someone asked for it while it was held."),
                ),
            ],
        ),
    ]
