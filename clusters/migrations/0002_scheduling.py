from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("clusters", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="drained",
            field=models.BooleanField(default=False, help_text="An admin has closed it to new tasks."),
        ),
        migrations.AddField(
            model_name="node",
            name="silent_since",
            field=models.DateTimeField(help_text="When it was first seen down, or not listed.", null=True),
        ),
    ]
