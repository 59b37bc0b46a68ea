"""QEMU guests with Debian's own kernel, so with real NFS and cgroup v2, on a network that has no route out.

Whoever uses this must be in a network namespace of their own, as `make test-pool` is.
"""

import shlex
import socket
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

SECONDS = 900
# As Debian's installer writes it.
HOSTS = "127.0.0.1\\tlocalhost\\n127.0.1.1\\t{name}.lab {name}\\n"


def patiently(condition):
    """As `eventually`, for emulated machines."""
    deadline = time.monotonic() + SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "Gave up waiting."
        time.sleep(3)
    return result


def make_network():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This network namespace is in use."
    commands = ["link set lo up", "link add lab up type bridge", "address add 10.23.0.254/24 dev lab"]
    for number in range(1, 5):
        commands += [f"tuntap add box{number} mode tap", f"link set box{number} master lab up"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Guest:
    def __init__(self, disk, folder, number):
        self.disk, self.folder, self.number = Path(disk), Path(folder), number
        self.name, self.address = f"box{number}", f"10.23.0.{number}"
        self.threads = 4 if number == 4 else 2
        self.ssh_options = ["-F", "/dev/null", "-i", str(self.disk / "key"), "-oBatchMode=yes"]
        self.ssh_options += [
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oLogLevel=ERROR",
        ]

    @contextmanager
    def running(self, *, packages=None, clock_ahead=0):
        """What it writes is gone afterwards. It can mount the folder `packages`, read-only."""
        clock = datetime.now(UTC) + timedelta(seconds=clock_ahead)
        # With programs at fixed addresses, QEMU need not translate them again for each process.
        boot = f"root=/dev/vda rw console=ttyS0 mitigations=off norandmaps systemd.hostname={self.name}"
        command = [
            "qemu-system-x86_64",
            "-accel",
            "tcg",
            "-cpu",
            "Nehalem",
            "-smp",
            f"{self.threads},threads=2",
            "-m",
            "3G",
        ]
        command += ["-nodefaults", "-display", "none", "-serial", f"file:{self.folder}/{self.name}.console"]
        command += ["-kernel", self.disk / "vmlinuz", "-initrd", self.disk / "initrd", "-append", boot]
        command += ["-drive", f"file={self.disk}/disk,format=raw,if=virtio,snapshot=on,cache=unsafe"]
        command += ["-netdev", f"tap,id=lab,ifname={self.name},script=no,downscript=no"]
        command += ["-device", f"virtio-net,netdev=lab,mac=52:54:00:23:00:0{self.number}"]
        command += ["-device", "virtio-rng", "-rtc", f"base={clock:%Y-%m-%dT%H:%M:%S}"]
        if packages:
            command += [
                "-virtfs",
                f"local,path={packages},mount_tag=packages,security_model=none,readonly=on",
            ]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:
            try:
                yield self
            finally:
                qemu.kill()

    def ssh(self, script, account="ops"):
        command = ["ssh", *self.ssh_options, "-oConnectTimeout=30", f"{account}@{self.address}", script]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, text=True, timeout=SECONDS, **pipes)

    def sh(self, script, account="root"):
        """Returns all that it printed. A person logs in by ssh, as they would."""
        script = f"sh -ec {shlex.quote(script)}"
        done = self.ssh(f"cd /; sudo {script}") if account == "root" else self.ssh(script, account)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def put(self, *paths):
        subprocess.run(["scp", "-qr", *self.ssh_options, *paths, f"ops@{self.address}:/tmp"], check=True)

    def wait_for_boot(self, after=""):
        """Returns the boot's id."""

        def new_boot():
            done = self.ssh("cat /proc/sys/kernel/random/boot_id")
            return done.returncode == 0 and done.stdout != after and done.stdout

        return patiently(new_boot)

    def finish_installing(self):
        self.wait_for_boot()
        self.sh(f"printf '{HOSTS.format(name=self.name)}' >/etc/hosts")

    def reboot(self):
        boot = self.wait_for_boot()
        self.sh(
            "sync; systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot --force --force"
        )
        self.wait_for_boot(after=boot)
