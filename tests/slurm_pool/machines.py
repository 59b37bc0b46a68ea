"""Makes four throwaway machines out of namespaces, starts a real Slurm on them, and runs pytest on the first.

    python -m tests.slurm_pool.machines [PYTEST ARGUMENTS]
    python -m tests.slurm_pool.machines --run COMMAND...    # as root
    python -m tests.slurm_pool.machines --lab COMMAND...    # as ada, with Muster running

The machines are `server`, which has slurmctld, and the nodes of `cluster.py`. They see this machine's files,
and their writes go to memory, except those to the repository. They reach only one another. By hand,
`on node1 COMMAND` runs a command on a node.

It needs root, cgroup v1, and Debian's slurmctld, slurmd, slurm-client, munge, sudo and iproute2.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.wait import eventually

REPOSITORY = Path(__file__).resolve().parents[2]
MARKER = Path("/etc/muster-slurm-test-machine")
PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CONTROLLERS = ("freezer", "memory", "devices")
PASSED_ON = ("CI", "TERM", "COLUMNS", "PYTEST_ADDOPTS", "TEST_FRAMEWORKS")

_OWN_FOLDERS = """\
for folder in run dev var/tmp; do mount -t tmpfs -o mode=755 none $root/$folder; done
chmod 1777 $root/var/tmp
for device in null:3 zero:5 full:7 random:8 urandom:9; do
    mknod -m 666 $root/dev/${device%:*} c 1 ${device#*:}
done
mknod -m 666 $root/dev/tty c 5 0
mkdir -m 1777 $root/dev/pts $root/dev/shm
mount -t devpts -o newinstance,ptmxmode=666,gid=5,mode=620 none $root/dev/pts
ln -s pts/ptmx $root/dev/ptmx
ln -s /proc/self/fd $root/dev/fd
for stream in stdin:0 stdout:1 stderr:2; do ln -s fd/${stream#*:} $root/dev/${stream%:*}; done
mount -t proc none $root/proc
mount -t sysfs -o ro none $root/sys
mount -t tmpfs -o mode=755 none $root/sys/fs/cgroup
for controller in $controllers; do
    mkdir $root/sys/fs/cgroup/$controller
    mount -t cgroup -o $controller none $root/sys/fs/cgroup/$controller
done
ip link set lo up
"""
# The shell stays, as the process that reaps orphans. When it ends, so does all else.
_SERVER = """\
mount -t tmpfs none {top}
mkdir {top}/upper {top}/work {top}/root
root={top}/root
mount -t overlay -o lowerdir=/,upperdir={top}/upper,workdir={top}/work none $root
mount -t tmpfs -o mode=755 none $root/home
mount -t tmpfs none $root/tmp
{own_folders}
for folder in {needed}; do
    mkdir -p $root$folder
    above=$folder
    while above=$(dirname $above); [ $above != / ]; do [ ! -w $root$above ] || chmod o+x $root$above; done
    mount --bind $folder $root$folder
    [ $folder = {repository} ] || mount -o remount,bind,ro $root$folder
done
cd $root
pivot_root . mnt
umount --lazy /mnt
cd {repository}
hostname server
touch {marker}
{python} -m tests.slurm_pool.cluster </dev/null
"$@"
exit
"""


def own_folders():
    """Shell code that gives the machine at $root the folders that no two machines share."""
    return f"controllers='{' '.join(CONTROLLERS)}'\n{_OWN_FOLDERS}"


def needed_folders():
    """They may be in /tmp or /home, or on other disks, which an overlay leaves out."""
    folders = {REPOSITORY, sys.prefix, sys.base_prefix, os.environ.get("TEST_FRAMEWORKS", ""), *sys.path}
    found = {Path(folder).absolute() for folder in folders if folder and Path(folder).is_dir()}
    return sorted(folder for folder in found if not found & set(folder.parents))


@contextmanager
def _own_cgroup(controller):
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    if not (own := next((path for _, name, path in lines if name == controller), None)):
        sys.exit(f"This needs cgroup v1's {controller} controller.")
    folder = Path(tempfile.mkdtemp(prefix="muster-test-", dir=f"/sys/fs/cgroup/{controller}{own}"))
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        eventually(lambda: _remove_cgroup(folder), lambda: f"{folder} still has processes.")


def _remove_cgroup(folder):
    # A frozen process cannot end.
    for state in folder.rglob("freezer.state"):
        with suppress(OSError):
            state.write_text("THAWED")
    for below, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            Path(below).rmdir()
    return not folder.exists()


def _end(*_):
    # `timeout` sends a second signal, which would cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(143)


def run_on_server(command):
    if os.geteuid() or not all(shutil.which(name, path=PATH) for name in ("slurmctld", "slurmd", "munged")):
        sys.exit("Run as root, with slurmctld, slurmd, slurm-client and munge installed.")
    os.umask(0o022)
    signal.signal(signal.SIGTERM, _end)
    env = {"PATH": PATH, "HOME": "/root", "LANG": "C.UTF-8", "SLURM_CONF": "/etc/slurm/slurm.conf"}
    env |= {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    with tempfile.TemporaryDirectory(prefix="muster-slurm-") as top, ExitStack() as stack:
        cgroups = [stack.enter_context(_own_cgroup(controller)) for controller in reversed(CONTROLLERS)]
        script = _SERVER.format(
            top=top,
            own_folders=own_folders(),
            needed=shlex.join(map(str, needed_folders())),
            repository=shlex.quote(str(REPOSITORY)),
            marker=MARKER,
            python=shlex.quote(sys.executable),
        )
        unshare = ["unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup", "--kill-child"]
        return subprocess.run(
            ["setpriv", "--pdeathsig=KILL", *unshare, "sh", "-ec", script, "sh", *command],
            preexec_fn=lambda: [(cgroup / "cgroup.procs").write_text("0") for cgroup in cgroups],
            env=env,
        ).returncode


def main(*arguments):
    if arguments[:1] == ("--run",):
        return run_on_server(arguments[1:])
    if arguments[:1] == ("--lab",):
        return run_on_server([sys.executable, "-m", "tests.slurm_pool.lab", *arguments[1:]])
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-o", "testpaths=tests/slurm_pool"]
    return run_on_server([*pytest, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
