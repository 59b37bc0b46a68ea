"""Import it after `django.setup()`."""

import gc

from celery import Celery

import bus
from control.tasks import AUDIT_SECONDS, SWEEP_SECONDS

# A pass over a large pool makes many objects and no cycles. By default, collecting takes a third of its time.
gc.set_threshold(50_000)

app = Celery("muster")
app.conf.update(
    # Celery would prefer a CELERY_BROKER_URL meant for some other program to a plain `broker_url`.
    broker_read_url="memory://",
    broker_write_url="memory://",
    broker_transport_options={"polling_interval": 0.02},
    task_ignore_result=True,
    worker_enable_remote_control=False,
    # With a limit, the in-memory worker stalls for seconds whenever it has been reached.
    worker_prefetch_multiplier=0,
    beat_schedule={
        "sweep": {"task": bus.Work.SWEEP.value, "schedule": SWEEP_SECONDS},
        "audit": {"task": bus.Work.AUDIT.value, "schedule": AUDIT_SECONDS},
    },
)
app.set_default()
