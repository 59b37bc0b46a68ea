"""A lab's machines as the playbook finds them, and the admin who runs it."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.pool.guests import Guest, patiently

REPOSITORY = Path(__file__).parents[2]
ANSIBLE = os.environ.get("TEST_ANSIBLE") or Path(sys.executable).with_name("ansible-playbook")
# As the real one does, it makes the device files when it is first run. Its order is not that of the files.
NVIDIA_SMI = """#!/bin/sh
for minor in 0 1; do [ -e /dev/nvidia$minor ] || mknod -m 666 /dev/nvidia$minor c 195 $minor; done
cat <<END
<nvidia_smi_log>
<gpu><product_name>NVIDIA GeForce RTX 4090</product_name><minor_number>1</minor_number></gpu>
<gpu><product_name>NVIDIA A100-SXM4-80GB</product_name><minor_number>0</minor_number></gpu>
</nvidia_smi_log>
END
"""
# The commands of docs/workstation.md.
WORKSTATION = """cd /tmp
/opt/muster/bin/pip install --quiet --no-deps muster_gpu-*.whl
ln -s /opt/muster/bin/muster /usr/local/bin/
useradd --system --home-dir /var/lib/muster muster
groupadd muster-users
install -m 440 workstation/sudoers /etc/sudoers.d/muster
install -D -m 644 workstation/clusters.yaml /etc/muster/clusters.yaml
install -m 644 workstation/muster.service /etc/systemd/system/
systemctl enable --now muster
usermod --append --groups muster-users ada
sudo -Hu muster muster user add ada --unix ada
"""
ADA = """useradd --create-home --uid {uid} --shell /bin/bash ada
install -d -o ada /home/ada/.ssh
install -o ada /home/ops/.ssh/authorized_keys /home/ada/.ssh
echo mine | install -o ada /dev/stdin /home/ada/notes
"""


class Run(NamedTuple):
    status: int
    printed: str

    @property
    def changed(self):
        """By machine."""
        return {
            name: int(n) for name, n in re.findall(r"(?m)^(box\d) +: ok=\d+ +changed=(\d+)", self.printed)
        }


class Lab(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.disk = folder, Path(os.environ["TEST_POOL_DISK"])
        self.boxes = [Guest(self.disk, folder, number) for number in range(1, 5)]
        self.with_key = {"ssh_key": (self.disk / "key.pub").read_text().strip()}
        self.inventory_size, self.people = 3, {"ada": {"admin": True}, "bob": self.with_key}
        self.packages = next(Path(os.environ["TEST_FRAMEWORKS"]).glob("pytorch/lib/*/site-packages"))

    def boot(self, box, **options):
        self.enter_context(box.running(packages=self.packages, **options))

    def set_up(self):
        """box1 is a workstation. box2 has GPUs, and its own files of ada's. box3's clock is wrong."""
        box1, box2, box3 = self.boxes[:3]
        self.boot(box1)
        self.boot(box2)
        self.boot(box3, clock_ahead=900)
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", self.folder, REPOSITORY]
        subprocess.run([*build, "--no-build-isolation"], check=True)
        for box in (box1, box2, box3):
            box.finish_installing()
        box2.sh(f"echo {shlex.quote(NVIDIA_SMI)} | install /dev/stdin /usr/bin/nvidia-smi")
        box2.sh(ADA.format(uid=1002))
        box1.put(*self.folder.glob("*.whl"), REPOSITORY / "deploy/workstation")
        box1.sh(ADA.format(uid=1001) + WORKSTATION)

    def play(self, *options):
        hosts = {box.name: {"ansible_host": box.address} for box in self.boxes[: self.inventory_size]}
        inventory = self.folder / "inventory.yaml"
        inventory.write_text(yaml.safe_dump({"all": {"hosts": hosts, "vars": {"people": self.people}}}))
        command = [
            ANSIBLE,
            "-i",
            inventory,
            "deploy/pool/playbook.yaml",
            "--user=ops",
            "--timeout=120",
            *options,
        ]
        command += [f"--ssh-common-args={shlex.join(self.boxes[0].ssh_options)}"]
        # There is no route to an index, so the build gets hatchling from the disk's wheels.
        env = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.disk / "wheels")}
        env |= {"ANSIBLE_HOME": str(self.folder), "LC_ALL": "C.UTF-8"}
        # Or it could reuse a connection to another lab's guest, which has the same address.
        env["ANSIBLE_SSH_CONTROL_PATH_DIR"] = str(self.folder)
        with (log := self.folder / "ansible.log").open("w") as file:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            status = subprocess.run(command, cwd=REPOSITORY, env=env, **pipes).returncode
        return Run(status, log.read_text())

    def apply(self, *options):
        run = self.play(*options)
        assert run.status == 0, run.printed
        return run.changed

    def sh(self, script, account="ada"):
        """On the server, where people use Muster."""
        return self.boxes[0].sh(script, account)

    def start(self, options, script, account="ada"):
        """Returns the job's id, once it runs."""
        command = shlex.quote(f"echo has-started; {script}")
        self.sh(f"muster run --detach {options} -- sh -c {command}", account)
        job = yaml.safe_load(self.sh("muster jobs --json --limit 1", account))[0]["id"]
        patiently(lambda: "has-started" in self.boxes[0].ssh(f"muster logs {job}", account).stdout)
        return job

    def job(self, job):
        return yaml.safe_load(self.sh(f"muster show {job} --json"))
