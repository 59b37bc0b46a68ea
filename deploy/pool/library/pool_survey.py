"""An Ansible module that reports what the playbook has to know of a machine. It changes nothing."""

import grp
import json
import os
import platform
import pwd
import re
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ansible.module_utils.basic import AnsibleModule

CPUS = Path("/sys/devices/system/cpu")
PACKAGE_LINE = "${db:Status-Status} ${Package}\n"
# The server would refuse to start on these. A job whose log is not all copied counts too.
UNFINISHED_LOCAL_JOBS = """
    SELECT job.id FROM jobs_job job JOIN clusters_cluster cluster ON cluster.id = job.cluster_id
    WHERE cluster.submitter = 'local' AND cluster.active AND (
        job.state NOT IN ('succeeded', 'failed', 'cancelled') OR job.id IN (
            SELECT attempt.job_id FROM jobs_attempt attempt
            JOIN jobs_task task ON task.attempt_id = attempt.id JOIN jobs_log log ON log.task_id = task.id
            WHERE NOT attempt.cleaned AND NOT log.done))
    ORDER BY 1"""


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def text_of(path: str | Path) -> str:
    return Path(path).read_text(errors="replace") if Path(path).is_file() else ""


def addresses() -> list[str]:
    """That of the default route comes first."""
    routed = [
        route.get("dev") for route in json.loads(output("ip", "-4", "-json", "route", "show", "default"))
    ]
    links = json.loads(output("ip", "-4", "-json", "address", "show", "scope", "global"))
    links.sort(key=lambda link: link.get("ifname") not in routed)
    return [found["local"] for link in links for found in link["addr_info"] if found]


def gpus() -> list[dict[str, Any]]:
    if not shutil.which("nvidia-smi"):
        return []
    # As a service, because logins may be kept off the GPUs.
    report = output("systemd-run", "--quiet", "--pipe", "--wait", "--collect", "nvidia-smi", "-q", "-x")
    return [
        {
            "model": card.findtext("product_name"),
            "minor": int(card.findtext("minor_number")),
            "mig": card.findtext("mig_mode/current_mig") == "Enabled",
        }
        for card in ElementTree.fromstring(report).iter("gpu")
    ]


def paths_in_use() -> dict[str, str]:
    """Each with a process that uses it. This login does not count, nor do systemd's own for a user."""
    found, own = {}, text_of("/proc/self/cgroup")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (cgroup := text_of(process / "cgroup")) != own and "/session.slice/" not in cgroup:
                name = f"{process.name} ({text_of(process / 'comm').strip()})"
                for link in (process / "cwd", process / "exe", *process.glob("fd/*")):
                    found[str(link.readlink())] = name
    return found


def folder(path: Path, mounts: dict[str, str], in_use: dict[str, str]) -> dict[str, Any]:
    """What sharing it would hide."""
    on = next(mounts[str(above)] for above in (path, *path.parents) if str(above) in mounts)
    return {
        "exists": path.exists(),
        "entries": sorted(entry.name for entry in path.iterdir()) if path.is_dir() else [],
        "is_link": path.resolve() != path,
        "is_mount": any(Path(point).is_relative_to(path) for point in mounts),
        "is_remote": on.startswith(("nfs", "autofs", "cifs", "fuse")),
        "used_by": next((name for used, name in in_use.items() if f"{used}/".startswith(f"{path}/")), ""),
        "aside_is_taken": os.path.lexists(f"{path}.local"),
        "ssh_keys": re.findall(r"(?m)^[^#\n]*?\b(AAAA\S+)", text_of(path / ".ssh/authorized_keys")),
    }


def unfinished_local_jobs() -> list[int]:
    """From the database, since jobs outlive a server that is stopped."""
    if not (database := Path("/var/lib/muster/muster.sqlite3")).exists():
        return []
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        return [job for (job,) in connection.execute(UNFINISHED_LOCAL_JOBS)]


def survey(people: list[str], shared_folders: list[str]) -> dict[str, Any]:
    release = platform.freedesktop_os_release()
    accounts = {
        entry.pw_name: {
            "uid": entry.pw_uid,
            "gid": entry.pw_gid,
            "home": entry.pw_dir,
        }
        for entry in pwd.getpwall()
    }
    groups = {entry.gr_name: entry for entry in grp.getgrall()}
    mounts = {line.split()[1]: line.split()[2] for line in text_of("/proc/mounts").splitlines()}
    block = re.search(r"(?s)# BEGIN Muster's pool\n(.*)# END Muster's pool", text_of("/etc/fstab"))
    from_server = [line.split()[1] for line in block[1].splitlines()] if block else []
    homes = [accounts.get(name, {}).get("home", f"/home/{name}") for name in people]
    in_use = paths_in_use()
    found = {
        "hostname": socket.gethostname().partition(".")[0],
        "release": f"{release['ID']} {release.get('VERSION_ID', 'testing')} {platform.machine()}",
        "cgroup_v2": mounts.get("/sys/fs/cgroup") == "cgroup2",
        "addresses": addresses(),
        "cpus": os.cpu_count(),
        "cores": len(set(map(text_of, CPUS.glob("cpu*/topology/thread_siblings_list")))),
        "sockets": len(set(map(text_of, CPUS.glob("cpu*/topology/physical_package_id")))),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20,
        "accounts": accounts,
        "groups": {name: entry.gr_gid for name, entry in groups.items()},
        "members": groups["muster-users"].gr_mem if "muster-users" in groups else [],
        "lingering": [path.name for path in Path("/var/lib/systemd/linger").glob("*")],
        "folders": {
            path: folder(Path(path), mounts, in_use)
            for path in (*homes, *shared_folders)
            if path not in from_server
        },
        "signed_in": [
            name
            for name, home in zip(people, homes, strict=True)
            if home not in from_server and Path(home, ".config/muster/login.json").exists()
        ],
        "packages": re.findall(r"(?m)^installed (\S+)", output("dpkg-query", "-Wf", PACKAGE_LINE)),
        "slurm_conf": text_of("/etc/slurm/slurm.conf"),
        "service": output("systemctl", "show", "--value", "--property=ExecStart", "muster").strip(),
        "crontabs": [path.name for path in Path("/var/spool/cron/crontabs").glob("*")],
        "with_images": [
            name
            for name, account in accounts.items()
            if account["uid"] >= 1000
            and name not in people
            and Path(account["home"], ".local/share/containers/storage").exists()
            and not Path("/var/lib/muster-images").exists()
        ],
        "clusters_file": text_of("/etc/muster/clusters.yaml"),
        "installed": text_of("/opt/muster/installed").strip(),
        "unfinished_local_jobs": unfinished_local_jobs(),
    }
    try:
        return found | {"gpus": gpus(), "gpu_fault": ""}
    except subprocess.SubprocessError as error:
        said = error.stdout if isinstance(error, subprocess.CalledProcessError) else "It does not answer."
        return found | {"gpus": [], "gpu_fault": said.strip() or "It printed nothing."}


if __name__ == "__main__":
    names = {"type": "list", "elements": "str"}
    module = AnsibleModule({"people": names, "shared_folders": names}, supports_check_mode=True)
    module.exit_json(changed=False, machine=survey(**module.params))
