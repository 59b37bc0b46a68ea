import pytest
from django.core.management import call_command

from jobs.models import Event, Job
from jobs.states import Move
from jobs.transitions import IllegalMove, Reason, transition
from tests.documents import job


@pytest.mark.parametrize("move", Move)
def test_nothing_revives_a_finished_job(pool, move):
    pool.admin.cancel(pool.admin.submit(job()))
    with pytest.raises(IllegalMove):
        transition(Job.objects.get(), move, Reason("Late."))
    assert (Job.objects.get().state, Event.objects.count()) == ("cancelled", 2)


def test_the_migrations_match_the_models(db, capsys):
    call_command("makemigrations", "--dry-run")
    assert capsys.readouterr().out.strip() == "No changes detected"
