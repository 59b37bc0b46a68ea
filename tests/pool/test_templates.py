"""The real Ansible reads the playbook and fills in its templates, and the real Slurm reads those."""

import json
import os
import shutil
import subprocess

import pytest

from tests.pool.lab import ANSIBLE
from tests.pool.surveys import PLAYBOOK, gpu, host, plan
from tests.support.services import lacking

pytestmark = pytest.mark.slow
# In namespaces of its own, which end with it.
ASK_SLURM = """ip link set lo up
ip address add 10.0.0.1/32 dev lo
hostname box1
for folder in /etc/slurm /etc/munge /run /var/lib /var/log; do mount -t tmpfs -o mode=755 none $folder; done
install -d -o slurm /var/lib/slurm/slurmctld /var/log/slurm
mkdir /run/munge /var/lib/munge /var/log/munge
cp *.conf /etc/slurm
mungekey
munged --force
slurmctld
until sinfo >/dev/null 2>&1; do pidof -q slurmctld || { cat /var/log/slurm/*; exit 1; }; done
sinfo --noheader --Node --partition muster --format '%N %c %m %G'
sinfo --noheader --format '%P %p %l %g'
"""


def ansible(folder, *arguments):
    if not shutil.which(ANSIBLE):
        lacking("This needs ansible-core.")
    env = os.environ | {"ANSIBLE_HOME": str(folder), "LC_ALL": "C.UTF-8"}
    done = subprocess.run([ANSIBLE, *arguments], env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_ansible_reads_the_playbook_and_the_example(tmp_path):
    ansible(tmp_path, "--syntax-check", "-i", PLAYBOOK.with_name("inventory.example.yaml"), PLAYBOOK)


def test_slurm_reads_its_files(tmp_path):
    if os.getuid() or not shutil.which("slurmctld"):
        lacking("This needs root and Slurm.")
    pool = plan(
        host(1),
        host(2, memory=515000, cpus=24, cores=16, sockets=1, gpus=[gpu(2, "Tesla T4"), gpu(0), gpu(1)]),
    )
    fill_in = {"src": f"{PLAYBOOK.parent}/templates/{{{{ item }}}}.j2", "dest": f"{tmp_path}/{{{{ item }}}}"}
    task = {"template": fill_in | {"mode": "644"}, "loop": ["slurm.conf", "gres.conf", "cgroup.conf"]}
    variables = {"pool": pool, "server": "box1", "ansible_remote_tmp": str(tmp_path)}
    play = {"hosts": "localhost", "gather_facts": False, "vars": variables, "tasks": [task]}
    (tmp_path / "play.json").write_text(json.dumps([play]))
    ansible(tmp_path, tmp_path / "play.json")
    command = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
    env = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": "/etc/slurm/slurm.conf"}
    done = subprocess.run(
        [*command, "sh", "-ec", ASK_SLURM], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.splitlines() == [
        "box1 16 59904 (null)",
        "box2 16 489216 gpu:nvidia_a100_sxm4_80gb:2,gpu:tesla_t4:1",
        "muster 2 infinite muster-users,muster",
        "direct* 1 infinite muster-users,muster",
    ], done.stderr
