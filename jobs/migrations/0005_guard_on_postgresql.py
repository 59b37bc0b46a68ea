"""Has PostgreSQL guard shared devices, as 0003 has SQLite."""

from typing import Any

from django.db import migrations

# The lock on the device makes a second writer wait, and then count what the first has committed.
GUARD = """
CREATE FUNCTION no_more_than_a_device() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM clusters_device WHERE id = NEW.device_id FOR NO KEY UPDATE;
    IF (SELECT SUM(amount) FROM jobs_allocation WHERE device_id = NEW.device_id AND released_at IS NULL) > 1000 THEN
        RAISE check_violation USING MESSAGE = 'more than the whole of a device would be given out';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER no_more_than_a_device AFTER INSERT OR UPDATE ON jobs_allocation FOR EACH ROW
WHEN (NEW.device_id IS NOT NULL AND NEW.released_at IS NULL) EXECUTE FUNCTION no_more_than_a_device()
"""


def guard_devices(_: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute(GUARD)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0004_usage")]

    operations = [migrations.RunPython(guard_devices)]
