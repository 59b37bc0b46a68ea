"""Machines as the playbook's survey reports them."""

import runpy
from pathlib import Path

PLAYBOOK = Path(__file__).parents[2] / "deploy/pool/playbook.yaml"
FILTERS = runpy.run_path(PLAYBOOK.parent / "filter_plugins/pool_plan.py")["FilterModule"]().filters()


def host(number, *, address=None, **facts):
    survey = {
        "hostname": f"box{number}",
        "release": "debian 12 x86_64",
        "cgroup_v2": True,
        "addresses": [f"192.168.0.{number}", f"10.0.0.{number}"],
        "cpus": 16,
        "cores": 8,
        "sockets": 2,
        "memory": 64000,
        **{key: {} for key in ("accounts", "groups", "folders")},
        **{key: [] for key in ("members", "unfinished_local_jobs", "gpus", "crontabs", "with_images")},
        **dict.fromkeys(("slurm_conf", "clusters_file", "gpu_fault", "service"), ""),
    }
    return {
        "name": f"box{number}",
        "address": address,
        "ansible_host": f"10.0.0.{number}",
        "survey": survey | facts,
    }


def accounts(**uids):
    found = {name: {"uid": uid, "gid": uid, "home": f"/home/{name}"} for name, uid in uids.items()}
    return {"accounts": found, "groups": uids}


def folder(path="/home/ada", **facts):
    flags = dict.fromkeys(("is_link", "is_mount", "is_remote", "aside_is_taken"), False)
    return {"folders": {path: flags | {"exists": True, "entries": [], "ssh_keys": [], "used_by": ""} | facts}}


def gpu(minor, model="NVIDIA A100-SXM4-80GB", mig=False):
    return {"minor": minor, "model": model, "mig": mig}


def plan(*hosts, people=("ada",), shared=(), move_aside=False):
    return FILTERS["pool_plan"](list(hosts), dict.fromkeys(people), list(shared), move_aside, True)
