"""A real `muster up` on the cluster of `cluster.py`, and the people who use it."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.slurm_pool.cluster import CONF, PEOPLE, STATE_FOLDERS, Cluster, settings
from tests.slurm_pool.machines import PATH
from tests.support.migrated_database import migrated_database
from tests.support.server_process import Server
from tests.support.services import NO_DOCKER


class Account(Server):
    """`cli` and `start` run as it, in its home, with nothing in the environment but what a login gives."""

    def __init__(self, cluster, name, *clusters):
        super().__init__(Path(f"~{name}").expanduser(), *clusters, wrapper=cluster.wrapper(name))
        self.name = name
        self.env = {"HOME": str(self.folder), "USER": name, "SHELL": "/bin/bash", "PATH": PATH}
        self.env |= {"LANG": "C.UTF-8", "DOCKER_HOST": NO_DOCKER, "SLURM_CONF": str(CONF)}

    def own(self, path):
        shutil.chown(path, self.name, self.name)

    def submit(self, document):
        return json.loads(self.cli("apply", "-f", "-", "--json", stdin=json.dumps(document)).stdout)["id"]


@contextmanager
def running_lab(cluster, **keys):
    """Gives `server`, `ada` and `bob`. The keys are added to the cluster's settings. One runs at a time."""
    with ExitStack() as stack:
        server = stack.enter_context(Account(cluster, "muster", settings("muster", **keys)))
        people = {name: stack.enter_context(Account(cluster, name)) for name in PEOPLE}
        # An earlier server was killed, perhaps before it had cleaned up.
        for folder in (server.data, *STATE_FOLDERS["muster"].iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        cluster.output("install", "-d", "-m700", "-omuster", server.data)
        cluster.output("install", "-m600", "-omuster", migrated_database(), server.data / "muster.sqlite3")
        server.start()
        for adding in [server.begin("user", "add", name, "--unix", name) for name in PEOPLE]:
            assert "is signed in as" in (printed := "".join(adding.communicate())), printed
        yield SimpleNamespace(server=server, **people)


if __name__ == "__main__":
    with running_lab(Cluster()) as lab:
        sys.exit(subprocess.run([*Cluster().wrapper("ada"), *sys.argv[1:]], env=lab.ada.env).returncode)
