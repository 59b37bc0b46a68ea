"""The Slurm cluster on the machines of `machines.py`: its accounts, its nodes, and their faults.

A `Cluster` keeps nothing in memory, so any process of root on the server can make one.
"""

import compileall
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.slurm_pool.machines import MARKER, PATH, REPOSITORY, needed_folders, own_folders
from tests.support.wait import eventually

SERVER, PARTITION, PEOPLE = "server", "muster", ("ada", "bob")
GPUS = {"node1": ["a100"] * 4, "node2": ["a100"] * 4, "node3": ["a100", "a100", "t4", "t4"]}
"""The model of each /dev/nvidiaN. They have no driver: `test -r` says if the device cgroup allows one."""
NODES = tuple(GPUS)
CPUS, MEGABYTES = 16, 32768
"""Of each node. Only a job's memory is enforced."""
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate((SERVER, *NODES), 1)}
CONF, LOGS, SLURM_STATE = Path("/etc/slurm/slurm.conf"), Path("/var/log/slurm"), Path("/var/spool/slurmctld")
STATE_FOLDERS = {"muster": Path("/home/.muster"), "root": Path("/home/.muster-root")}

_CONF = f"""\
ClusterName=test
SlurmctldHost={SERVER}
SlurmUser=slurm
StateSaveLocation={SLURM_STATE}
SlurmdSpoolDir=/var/spool/slurmd-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={LOGS}/{SERVER}.log
SlurmdLogFile={LOGS}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=256
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
ReturnToService=2
SlurmdTimeout=10
MessageTimeout=4
# Above KillWait, or a cancelled job could be forgotten before anyone has seen how it ended.
MinJobAge=12
KillWait=5
PartitionName={PARTITION} Nodes=ALL Default=YES
"""
_CGROUP_CONF = """\
CgroupPlugin=cgroup/v1
CgroupAutomount=no
ConstrainDevices=yes
ConstrainRAMSpace=yes
"""
_ON = """\
#!/bin/sh
machine=$1; shift
exec nsenter --target "$(cat /run/machines/$machine)" --mount --net --uts --ipc --pid --cgroup "$@"
"""
_MUNGED = """\
mkdir /run/munge
munged --key-file=/etc/slurm/munge.key --seed-file=/run/munge/seed --log-file=/run/munge/log
"""
_SET_UP = f"""\
chmod 755 /usr/local/bin/on
chmod 440 /etc/sudoers.d/muster
chmod 600 /etc/slurm/munge.key
sed -i 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf
groupadd muster-users
useradd --uid 61000 --no-log-init --user-group --create-home --home-dir /var/lib/muster muster
for name in {" ".join(PEOPLE)}; do
    useradd -K UID_MIN=61001 -K UID_MAX=61999 --no-log-init --user-group --groups muster-users \
        --create-home --shell /bin/bash $name
done
install -d -o muster -g muster {STATE_FOLDERS["muster"]}
install -d {STATE_FOLDERS["root"]} /run/machines
install -d -o slurm -g slurm {SLURM_STATE} {LOGS}
echo 1 >/run/machines/{SERVER}
ip link add bridge type bridge
ip address add {ADDRESSES[SERVER]}/24 dev bridge
ip link set bridge up
{_MUNGED}"""
# 60 is a major number that no driver has.
_NODE = """\
read pid _ </proc/self/stat
mount -t tmpfs none /mnt
for folder in {in_tmp}; do mkdir -p /mnt/$folder; mount --bind /tmp/$folder /mnt/$folder; done
mount --move /mnt /tmp
umount --recursive /sys
root=
{own_folders}
for number in {gpus}; do mknod -m 666 /dev/nvidia$number c 60 $number; done
hostname {node}
{munged}
echo $pid
exec >/dev/null 2>&1
sleep infinity &
wait
"""


class Cluster:
    def __init__(self):
        self.env = {"PATH": PATH, "SLURM_CONF": str(CONF), "LANG": "C.UTF-8"}

    def wrapper(self, account="root", on=SERVER):
        """Put it before a command."""
        enter = [] if on == SERVER else ["on", on]
        return [*enter, "setpriv", f"--reuid={account}", f"--regid={account}", "--init-groups"]

    def run(self, *argv, account="root", on=SERVER, cwd=None, env=None, input=""):
        """Runs a command in the account's home. Returns its `CompletedProcess`."""
        home = Path(f"~{account}").expanduser()
        return subprocess.run(
            [*self.wrapper(account, on), "env", f"--chdir={cwd or home}", *map(str, argv)],
            env=self.env | {"HOME": str(home), "USER": account} | (env or {}),
            input=input,
            capture_output=True,
            text=True,
        )

    def output(self, *argv, **options):
        done = self.run(*argv, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def shell(self, script, **options):
        return self.output("sh", "-ec", script, **options)

    def submit(self, *arguments, **options):
        """Calls sbatch, and returns the job's id."""
        return int(self.output("sbatch", "--parsable", *arguments, **options))

    def queue(self, fields="%i %u %T %N", *options):
        """The words of each line of squeue."""
        lines = self.output("squeue", "--noheader", f"--format={fields}", *options).splitlines()
        return [line.split() for line in lines]

    def states(self):
        """Each node's state, as sinfo writes it."""
        return dict(map(str.split, self.output("sinfo", "--noheader", "--Node", "-o%N %T").splitlines()))

    def rpcs(self):
        """How many requests of each type slurmctld has had, apart from this count's own."""
        found = re.findall(r"^\s+([A-Z_]+) +\( *\d+\) count:(\d+)", self.output("sdiag"), re.MULTILINE)
        return {name: int(count) for name, count in found if name != "REQUEST_STATS_INFO"}

    def log(self):
        return "".join(f"\n{file}\n{file.read_text()[-2500:]}" for file in sorted(LOGS.glob("*.log")))

    # A machine's daemon is slurmctld on the server, and slurmd on a node.

    def start_daemon(self, on=SERVER):
        self.output(_daemon(on), on=on)
        listening = ["ss", "--no-header", "--listening", "--tcp", f"sport = {6817 if on == SERVER else 6818}"]
        eventually(lambda: self.output(*listening, on=on), self.log)

    def stop_daemon(self, on=SERVER, how=signal.SIGTERM):
        pid = self._signal_daemon(on, how)
        eventually(lambda: not Path(f"/proc/{self._init(on)}/root/proc/{pid}").exists(), self.log)

    def restart_daemon(self, on=SERVER, how=signal.SIGTERM):
        self.stop_daemon(on, how)
        self.start_daemon(on)

    @contextmanager
    def stopped(self, on=SERVER, how=signal.SIGTERM):
        """The daemon's port refuses connections."""
        self.stop_daemon(on, how)
        try:
            yield
        finally:
            self.start_daemon(on)

    @contextmanager
    def frozen(self, on=SERVER):
        """The daemon's port takes connections, and gives no answer."""
        self._signal_daemon(on, signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_daemon(on, signal.SIGCONT)

    @contextmanager
    def cut_off(self, node):
        """Its processes go on without a network. Unlike a real node's, they can still use /home."""
        self.output("ip", "link", "set", node, "nomaster")
        try:
            yield
        finally:
            self.output("ip", "link", "set", node, "master", "bridge")

    @contextmanager
    def powered_off(self, node):
        """All its processes end at once. It comes back with an empty /tmp."""
        self.output("ip", "link", "delete", node)
        os.kill(init := self._init(node), signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{init}/ns/pid").exists())
        try:
            yield
        finally:
            self._boot(node)

    def wait_until_idle(self):
        eventually(
            lambda: not self.queue() and set(self.states().values()) == {"idle"},
            lambda: f"{self.queue()} {self.states()} {self.log()}",
        )

    def reset(self):
        """Cancels every job, and returns drained and down nodes to service."""
        if jobs := [job for (job,) in self.queue("%A")]:
            self.run("scancel", *jobs)
        for node, state in self.states().items():
            if state.startswith(("drain", "down", "fail")):
                self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self.wait_until_idle()

    def _init(self, machine):
        return int(Path("/run/machines", machine).read_text())

    def _signal_daemon(self, on, how):
        pid = int(Path(f"/proc/{self._init(on)}/root/run/{_daemon(on)}.pid").read_text())
        self.shell(f"kill -{int(how)} {pid}", on=on)
        return pid

    def _boot(self, node):
        in_tmp = [
            str(folder.relative_to("/tmp")) for folder in needed_folders() if folder.is_relative_to("/tmp")
        ]
        script = _NODE.format(
            node=node,
            in_tmp=shlex.join(in_tmp),
            own_folders=own_folders(),
            gpus=" ".join(map(str, range(len(GPUS[node])))),
            munged=_MUNGED,
        )
        unshare = ["setsid", "--fork", "unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--fork"]
        with subprocess.Popen(
            [*unshare, "sh", "-ec", script],
            env=self.env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as starting:
            pid = int(starting.stdout.readline())
        Path("/run/machines", node).write_text(str(pid))
        # The same hardware address at each boot, as the others remember it.
        peer = f"eth0 address 02:00:00:00:00:0{NODES.index(node) + 1} netns {pid}"
        self.shell(f"ip link add {node} type veth peer {peer}; ip link set {node} master bridge up")
        self.shell(f"ip address add {ADDRESSES[node]}/24 dev eth0; ip link set eth0 up", on=node)
        self.start_daemon(node)


def settings(account="root", **keys):
    """The cluster, as written in the clusters file of a server that runs as this account."""
    folders = {"state_folder": str(STATE_FOLDERS[account]), "shared_folders": ["/home"]}
    return {"name": "pool", "submitter": "slurm", "partition": PARTITION} | folders | keys


def _daemon(machine):
    return "slurmctld" if machine == SERVER else "slurmd"


def _files():
    rule = (REPOSITORY / "deploy/workstation/sudoers").read_text()
    rule = rule.replace("/opt/muster/bin", str(Path(sys.executable).parent))
    nodes, devices = "", ""
    for node, models in GPUS.items():
        gres = ",".join(f"gpu:{model}:{models.count(model)}" for model in dict.fromkeys(models))
        nodes += f"NodeName={node} CPUs={CPUS} RealMemory={MEGABYTES} Gres={gres}\n"
        for number, model in enumerate(models):
            devices += f"NodeName={node} Name=gpu Type={model} File=/dev/nvidia{number}\n"
    return {
        CONF: _CONF + nodes,
        "/etc/slurm/gres.conf": devices,
        "/etc/slurm/cgroup.conf": _CGROUP_CONF,
        "/etc/slurm/munge.key": os.urandom(64).hex(),
        "/etc/hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()),
        # Tests that use the submitter in their own process are root.
        "/etc/sudoers.d/muster": rule.replace("Defaults:muster", "Defaults:muster,root"),
        "/usr/local/bin/on": _ON,
    }


def _start():
    assert MARKER.exists(), "This changes /etc, so only machines.py may run it."
    for path, text in _files().items():
        Path(path).write_text(text)
    # As pip does at an install. Other accounts cannot, and would compile each module at each start.
    compileall.compile_dir(REPOSITORY / "muster", quiet=2)
    (cluster := Cluster()).shell(_SET_UP)
    cluster.start_daemon()
    with ThreadPoolExecutor() as threads:
        list(threads.map(cluster._boot, NODES))
    cluster.wait_until_idle()


if __name__ == "__main__":
    _start()
