"""Works out the pool from the inventory and the machines' surveys, or says what stands in its way."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml

Facts = dict[str, Any]

RELEASES = ("debian 12", "debian 13", "ubuntu 24.04")
STATE_FOLDER = "/home/.muster"
# NFS goes by numbers, and those of system accounts differ between machines. No tool gives out this one.
MUSTER_ID = 60900
MUSTER = {"uid": MUSTER_ID, "gid": MUSTER_ID, "group": "muster", "home": "/var/lib/muster"}
MARK = "Written by Muster's pool playbook"
SERVICE_ARGUMENTS = "--data /var/lib/muster --clusters /etc/muster/clusters.yaml"
ONLY_LOCAL_KEYS = ("run_as", "nodes", "trust_users")
_PATH = re.compile(r"(/[\w.+-]+)+")


def inventory_problems(people: Any, shared_folders: Any) -> list[str]:
    if not isinstance(people, dict) or not people:
        return ["List the people under `people:`, each on a line such as `ada:` or `ada: {admin: true}`."]
    problems = []
    for name, keys in people.items():
        if not isinstance(name, str) or not re.fullmatch(r"[a-z_][a-z0-9_.-]{0,31}", name):
            problems.append(f"{name!r} is not the name of a Unix account.")
        elif name in ("admin", "muster", "root"):
            problems.append(f"{name} cannot be one of the people: Muster has its own use for that name.")
        if not isinstance(keys := keys or {}, dict) or keys.keys() - {"admin", "ssh_key"}:
            problems.append(f"{name} can have only the keys admin and ssh_key, as in {{admin: true}}.")
        elif not isinstance(keys.get("admin", False), bool):
            problems.append(f"For {name}, write `admin: true` or `admin: false`.")
        elif "ssh_key" in keys and not re.fullmatch(r"\S+ AAAA[\w+/=]+( .*)?", str(keys["ssh_key"]).strip()):
            problems.append(f"The ssh_key of {name} must be the one line of a .pub file.")
    if not isinstance(shared_folders, list) or not all(_PATH.fullmatch(str(path)) for path in shared_folders):
        problems.append("Write shared_folders as a list such as [/data], with no space and no / at the end.")
    return problems


def plan(
    hosts: list[Facts], people: Facts, shared_folders: list[str], move_aside: bool, podman: bool
) -> Facts:
    """Each host has its inventory `name`, its `survey`, and its `address` and `ansible_host` or None."""
    machines = [host["survey"] | {"name": host["name"], "address": _address(host)} for host in hosts]
    server, *others = machines
    accounts = _accounts(machines, list(people))
    folders = [*(account["home"] for account in accounts.values()), *shared_folders]
    clusters, cluster_problems = _clusters(server, folders)
    problems = [
        *_machine_problems(machines),
        *_account_problems(machines, accounts),
        *_folder_problems(server, others, folders, shared_folders, move_aside),
        *_home_problems(server, others, accounts, people),
        *_problems_of_the_unlisted(server, others, shared_folders, podman),
        *cluster_problems,
    ]
    nodes = {machine["name"]: _node(machine) for machine in machines}
    return {
        "problems": problems,
        "nodes": nodes,
        "memory_per_cpu": min(node["memory"] // node["cpus"] for node in nodes.values()),
        "accounts": accounts,
        "exports": [STATE_FOLDER, *folders],
        "clusters": clusters,
        "state_folder": STATE_FOLDER,
        "muster_id": MUSTER_ID,
        "mark": MARK,
    }


def _address(host: Facts) -> str | None:
    own = host["survey"]["addresses"]
    if host["address"]:
        return host["address"] if host["address"] in own else None
    return next((address for address in (host["ansible_host"], host["name"], *own) if address in own), None)


def _node(machine: Facts) -> Facts:
    memory = machine["memory"]
    for_the_system = max(memory // 20, min(4096, memory // 4))
    gpus = [
        {"type": re.sub(r"[^a-z0-9]+", "_", gpu["model"].lower()).strip("_"), "minor": gpu["minor"]}
        for gpu in sorted(machine["gpus"], key=lambda gpu: gpu["minor"])
    ]
    counts = Counter(gpu["type"] for gpu in gpus)
    # Where cores differ in their threads, Slurm counts one for each.
    sockets, threads = machine["sockets"], machine["cpus"] // machine["cores"]
    cores = machine["cores"] // sockets
    return {
        "hostname": machine["hostname"],
        "address": machine["address"],
        "cpus": sockets * cores * threads,
        "topology": f"Sockets={sockets} CoresPerSocket={cores} ThreadsPerCore={threads}",
        # Rounded, because each kernel keeps a little more or less for itself.
        "memory": (memory - for_the_system) // 256 * 256,
        "gpus": gpus,
        "gres": ",".join(f"gpu:{kind}:{count}" for kind, count in counts.items()),
        "in_the_way": [path for path, found in machine["folders"].items() if found["entries"]],
        "is_workstation": bool(machine["service"] and _entries(machine, "local")),
    }


def _machine_problems(machines: list[Facts]) -> Iterator[str]:
    server = machines[0]
    for machine in machines:
        name, release = machine["name"], machine["release"]
        if release.rpartition(" ")[0] not in RELEASES:
            yield (
                f"{name} runs {release}. Install Debian 12 or 13, or Ubuntu 24.04. "
                "Earlier releases have neither Python 3.11 nor a Slurm that supports cgroup v2."
            )
        elif release != server["release"]:
            yield (
                f"{name} runs {release}, but the server runs {server['release']}. All need the same, "
                "so that their Slurm versions agree and a virtual environment works on each."
            )
        if not machine["cgroup_v2"]:
            yield f"{name} has no cgroup v2. Boot it without systemd.unified_cgroup_hierarchy=0."
        if not machine["address"]:
            own = ", ".join(machine["addresses"]) or "it has none"
            yield f"Set the `address` of {name} to one of its own IPv4 addresses ({own})."
        if machine["gpu_fault"]:
            yield f"nvidia-smi fails on {name}, so its GPUs would be left out: {machine['gpu_fault']}"
        if any(gpu["mig"] for gpu in machine["gpus"]):
            yield f"{name} has a GPU in MIG mode, which a pool cannot use. Run `nvidia-smi -mig 0` there."
        if jobs := machine["unfinished_local_jobs"]:
            yield (
                f"The Muster on {name} has {len(jobs)} unfinished job(s), such as job {jobs[0]}. "
                "Let them end, or cancel them."
            )
        if machine["service"] and SERVICE_ARGUMENTS not in machine["service"]:
            yield (
                f"The Muster on {name} keeps its files elsewhere. Move them, so that it runs with "
                f"`{SERVICE_ARGUMENTS}`."
            )
        if machine is not server and machine["service"] and _listed(machine) != _entries(machine, "local"):
            yield (
                f"The Muster on {name} has other clusters, and would be turned off. List {name} first, or "
                "remove its service."
            )
        if (conf := machine["slurm_conf"]) and MARK not in conf:
            yield (
                f"{name} has a slurm.conf of its own. To use that Slurm, see docs/slurm-cluster.md. "
                "To replace it, remove /etc/slurm/slurm.conf."
            )
        elif conf and f"\nSlurmctldHost={server['hostname']}(" not in conf:
            yield f"{name} belongs to a pool whose server is not {server['name']}. List that server first."
    for key in ("hostname", "address"):
        for value, count in Counter(machine[key] for machine in machines).items():
            if value and count > 1:
                yield f"{count} machines have the {key} {value}. Each needs its own."


def _accounts(machines: list[Facts], names: list[str]) -> dict[str, Facts]:
    """An account is as on the first machine that has it. A new one gets a number that no machine uses."""
    used = [account["uid"] for machine in machines for account in machine["accounts"].values()]
    used += [gid for machine in machines for gid in machine["groups"].values()]
    number = max(number for number in (999, *used) if number < 60000)
    accounts = {}
    for name in names:
        if machine := next((machine for machine in machines if name in machine["accounts"]), None):
            account = machine["accounts"][name]
            named = (group for group, gid in machine["groups"].items() if gid == account["gid"])
            accounts[name] = account | {"group": next(named, name)}
        else:
            # A run that was interrupted may have made only the group.
            made = next((machine["groups"][name] for machine in machines if name in machine["groups"]), None)
            number += 1
            ids = {"uid": number, "gid": made or number}
            accounts[name] = ids | {"group": name, "home": f"/home/{name}"}
    return accounts


def _account_problems(machines: list[Facts], accounts: dict[str, Facts]) -> Iterator[str]:
    for name, wanted in accounts.items():
        if wanted["uid"] < 1000 or not _PATH.fullmatch(wanted["home"]):
            yield f"{name} is not a person's account: its uid is {wanted['uid']}, its home {wanted['home']}."
    for name in sorted(set(machines[0]["members"]) - accounts.keys()):
        yield (
            f"{name} is in muster-users on the server, but not among the people. "
            f"List them, or run `gpasswd --delete {name} muster-users` there."
        )
    for machine in machines:
        for name, wanted in (accounts | {"muster": MUSTER}).items():
            for clash in _clashes(machine, name, wanted):
                yield f"On {machine['name']}, {clash}"


def _clashes(machine: Facts, name: str, wanted: Facts) -> Iterator[str]:
    uid, gid, group = wanted["uid"], wanted["gid"], wanted["group"]
    for other, account in machine["accounts"].items():
        if other != name and account["uid"] == uid:
            yield f"{other} has the uid {uid}, which is {name}'s. Give one a new uid with `usermod --uid`."
    for other, others_gid in machine["groups"].items():
        if other != group and others_gid == gid:
            yield f"the group {other} has the gid {gid}, which is {group}'s. Use `groupmod --gid` on one."
    if name == "muster":  # The playbook changes its numbers itself.
        return
    if machine["groups"].get(group, gid) != gid:
        yield f"the group {group} has the gid {machine['groups'][group]}. Run `groupmod --gid {gid} {group}`."
    for key in ("uid", "gid", "home"):
        if (found := machine["accounts"].get(name, wanted)[key]) != wanted[key]:
            yield f"{name} has the {key} {found}. Run `usermod --{key} {wanted[key]} {name}`."


def _folder_problems(
    server: Facts, others: list[Facts], folders: list[str], shared_folders: list[str], move_aside: bool
) -> Iterator[str]:
    for path in folders:
        if sum(PurePosixPath(other).is_relative_to(path) for other in (STATE_FOLDER, *folders)) > 1:
            yield f"{path} is shared twice, or holds another shared folder. Homes are shared already."
        on_server = server["folders"].get(path, {})
        if on_server.get("is_remote") or on_server.get("is_link"):
            yield f"On the server, {path} is a link or is not on its own disk, so it cannot be exported."
        if path in shared_folders and not on_server.get("exists"):
            yield f"The server has no folder {path}. Create it there."
        for machine in others:
            if not (found := machine["folders"].get(path)):
                continue
            where = f"On {machine['name']}, {path}"
            if found["is_link"] or found["is_mount"] or found["is_remote"]:
                yield f"{where} is a link or has a mount, which the server's folder would hide. Move it."
            elif found["entries"] and found["aside_is_taken"]:
                yield f"{where} has to move to {path}.local, but that exists. Rename it."
            elif not move_aside and (shown := [name for name in found["entries"] if name[0] != "."]):
                yield (
                    f"{where} has files, such as {shown[0]}, and the server's folder will take its place. "
                    f"Run again with `-e move_aside=true` to keep them there in {path}.local."
                )
            if found["used_by"]:
                yield (
                    f"{where} is in use by process {found['used_by']}, which would then write to the "
                    "server's. End it."
                )


def _home_problems(server: Facts, others: list[Facts], accounts: Facts, people: Facts) -> Iterator[str]:
    for name, account in accounts.items():
        keys = {*server["folders"].get(account["home"], {}).get("ssh_keys", ())}
        keys |= {*(people[name] or {}).get("ssh_key", "").split()}
        for machine in others:
            if not (home := machine["folders"].get(account["home"])):
                continue
            if set(home["ssh_keys"]) - keys:
                yield (
                    f"On {machine['name']}, {name}'s authorized_keys has a key that the server's lacks, and "
                    "that would stop working. Add it there or as their ssh_key, or remove it."
                )
            if name in machine["crontabs"]:
                yield (
                    f"On {machine['name']}, {name} has a crontab, whose commands would then write to the "
                    "server's home. Remove it, and put it back afterwards if that is wanted."
                )


def _problems_of_the_unlisted(
    server: Facts, others: list[Facts], shared_folders: list[str], podman: bool
) -> Iterator[str]:
    names = {account["uid"]: name for name, account in server["accounts"].items()}
    for machine in others:
        for name, account in machine["accounts"].items():
            if shared_folders and (uid := account["uid"]) >= 1000 and names.get(uid, name) != name:
                yield (
                    f"On {machine['name']}, {name} has the uid of the server's {names[uid]}, and would own "
                    f"their files in {shared_folders[0]}. Give one a new uid with `usermod --uid`."
                )
        for name in machine["with_images"] if podman else ():
            yield (
                f"On {machine['name']}, {name} is not listed and has Podman images, which Podman would no "
                "longer find. List them, or set `podman: false`."
            )


def _listed(machine: Facts) -> list[Facts]:
    return (yaml.safe_load(machine["clusters_file"]) or {}).get("clusters", [])


def _entries(machine: Facts, submitter: str) -> list[Facts]:
    return [entry for entry in _listed(machine) if entry.get("submitter") == submitter]


def _clusters(server: Facts, folders: list[str]) -> tuple[Facts | None, list[str]]:
    """The new clusters file, or None if it is right. A workstation keeps its name, and so its history."""
    listed, local = _listed(server), _entries(server, "local")
    ours = [entry for entry in _entries(server, "slurm") if entry.get("state_folder") == STATE_FOLDER]
    old = next(iter(ours + local), {"name": "pool"})
    new = {key: value for key, value in old.items() if key not in ONLY_LOCAL_KEYS}
    new |= {"submitter": "slurm", "partition": "muster", "state_folder": STATE_FOLDER}
    new["shared_folders"] = folders
    problems = []
    if len(ours + local) > 1:
        problems.append("The server's clusters file has several clusters on its own GPUs. Keep one.")
    job_folders = PurePosixPath(new.get("job_folders", "~"))
    if job_folders.is_absolute() and not any(map(job_folders.is_relative_to, folders)):
        problems.append(
            f"The cluster's job_folders is {job_folders}. Add a folder above it to shared_folders."
        )
    entries = [new if entry == old else entry for entry in listed] if old in listed else [*listed, new]
    return (None if entries == listed else {"clusters": entries}), problems


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"inventory_problems": inventory_problems, "pool_plan": plan}
