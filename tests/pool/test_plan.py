"""What the playbook makes of the machines that it finds."""

import json

import pytest
import yaml

from control.maintenance.configuration import checked_clusters
from muster.specs.gpu_models import model_matches
from tests.pool.surveys import FILTERS, PLAYBOOK, accounts, folder, gpu, host, plan

WORKSTATION = yaml.safe_load((PLAYBOOK.parents[1] / "workstation/clusters.yaml").read_text())["clusters"][0]
OTHER_POOL = "# Written by Muster's pool playbook.\nSlurmctldHost=box10(10.0.0.10)"


def listing(*entries):
    return {"clusters_file": json.dumps({"clusters": entries})}


@pytest.mark.parametrize(
    ("server", "node", "said"),
    [
        ({}, {"release": "ubuntu 22.04 x86_64"}, "box2 runs ubuntu 22.04 x86_64. Install Debian 12"),
        ({}, {"release": "debian 13 x86_64"}, "so that their Slurm versions agree"),
        ({}, {"release": "debian 12 aarch64"}, "All need the same"),
        ({}, {"cgroup_v2": False}, "box2 has no cgroup v2"),
        ({}, {"address": "10.0.0.9"}, "its own IPv4 addresses (192.168.0.2, 10.0.0.2)"),
        ({}, {"hostname": "box1"}, "2 machines have the hostname box1"),
        ({}, {"gpu_fault": "version mismatch"}, "its GPUs would be left out: version mismatch"),
        ({}, {"gpus": [gpu(0, mig=True)]}, "box2 has a GPU in MIG mode"),
        ({}, {"unfinished_local_jobs": [7, 8]}, "2 unfinished job(s), such as job 7"),
        ({}, {"slurm_conf": "ClusterName=ours"}, "box2 has a slurm.conf of its own"),
        ({}, {"slurm_conf": OTHER_POOL}, "whose server is not box1"),
        (
            accounts(ada=1001),
            accounts(ada=1002),
            "On box2, ada has the uid 1002. Run `usermod --uid 1001 ada`",
        ),
        (accounts(ada=1001), accounts(eve=1001), "On box2, eve has the uid 1001, which is ada's"),
        (accounts(eve=1001), accounts(ada=1001), "On box1, eve has the uid 1001, which is ada's"),
        (accounts(ada=1001), {"groups": {"docker": 1001}}, "the group docker has the gid 1001"),
        ({}, accounts(eve=60900), "eve has the uid 60900, which is muster's"),
        (accounts(ada=105), {}, "ada is not a person's account"),
        ({"members": ["ada", "eve"]}, {}, "eve is in muster-users on the server, but not among the people"),
        ({}, folder(entries=[".bashrc", "thesis"]), "On box2, /home/ada has files, such as thesis"),
        ({}, folder(entries=[".bashrc"], aside_is_taken=True), "/home/ada.local, but that exists"),
        ({}, folder(is_mount=True), "which the server's folder would hide"),
        (folder(ssh_keys=["a"]), folder(ssh_keys=["a", "b"]), "has a key that the server's lacks"),
        ({}, folder(used_by="77 (python)"), "/home/ada is in use by process 77 (python)"),
        ({}, folder() | {"crontabs": ["ada"]}, "On box2, ada has a crontab"),
        ({}, {"with_images": ["eve"]}, "eve is not listed and has Podman images"),
        ({"service": "muster up --data /disk/muster"}, {}, "The Muster on box1 keeps its files elsewhere"),
        ({}, {"service": "muster up"} | listing({"submitter": "yarn"}), "would be turned off"),
        (folder(is_remote=True), {}, "is not on its own disk"),
        (listing(WORKSTATION | {"job_folders": "/scratch/{user}"}), {}, "Add a folder above it"),
        (listing(WORKSTATION, WORKSTATION | {"name": "b"}), {}, "several clusters on its own GPUs"),
    ],
)
def test_what_stands_in_the_way_is_named(server, node, said):
    assert said in "\n".join(plan(host(1, **server), host(2, **node))["problems"])


@pytest.mark.parametrize(("shared", "said"), [("/data", "no folder /data"), ("/home", "is shared twice")])
def test_a_shared_folder_has_to_exist_apart_from_the_others(shared, said):
    assert said in plan(host(1), shared=[shared])["problems"][0]


def test_a_uid_with_two_names_matters_only_with_a_shared_folder():
    hosts = host(1, **accounts(boss=1000), **folder("/data")), host(2, **accounts(guest=1000))
    assert not plan(*hosts)["problems"]
    assert "guest has the uid of the server's boss" in plan(*hosts, shared=["/data"])["problems"][0]


def test_a_key_in_the_inventory_counts_as_the_servers():
    hosts, people = [host(1), host(2, **folder(ssh_keys=["AAAAb"]))], {"ada": {"ssh_key": "ssh-rsa AAAAb"}}
    assert not FILTERS["pool_plan"](hosts, people, [], False, True)["problems"]


@pytest.mark.parametrize(("entries", "move_aside"), [([".bashrc"], False), (["thesis"], True)])
def test_a_machines_own_files_are_moved_aside(entries, move_aside):
    pool = plan(host(1), host(2, **folder(entries=entries)), move_aside=move_aside)
    assert (pool["problems"], pool["nodes"]["box2"]["in_the_way"]) == ([], ["/home/ada"])


def test_accounts_keep_their_numbers_and_new_ones_get_numbers_that_no_machine_uses():
    server, node = accounts(ada=1001, muster=996, nobody=65534), accounts(bob=1002, eve=1007)
    pool = plan(host(1, **server), host(2, **node), people=["cy", "ada", "bob", "di"])
    found = {name: (account["uid"], account["gid"]) for name, account in pool["accounts"].items()}
    assert found == {"ada": (1001, 1001), "bob": (1002, 1002), "cy": (1008, 1008), "di": (1009, 1009)}
    assert not pool["problems"]


def test_a_machines_address_is_the_given_one_or_ansibles_or_that_of_its_default_route():
    pool = plan(host(1, address="192.168.0.1"), host(2), host(3) | {"ansible_host": "box3.example"})
    assert [node["address"] for node in pool["nodes"].values()] == ["192.168.0.1", "10.0.0.2", "192.168.0.3"]


@pytest.mark.parametrize("typed", ["A100", "A100-80GB", "NVIDIA A100-SXM4-80GB"])
def test_a_model_that_matched_on_a_workstation_matches_its_type_in_slurm(typed):
    assert model_matches(typed, plan(host(1, gpus=[gpu(0)]))["nodes"]["box1"]["gpus"][0]["type"])


def test_a_workstations_cluster_keeps_its_name_and_keys_and_other_clusters_stay():
    other, own = {"name": "try", "submitter": "simulated"}, {"env": {"A": "b"}, "node_timeout": "1m"}
    clusters = plan(host(1, **listing(WORKSTATION | own, other)))["clusters"]
    first, second = clusters["clusters"]
    assert (first["submitter"], first["shared_folders"], second) == ("slurm", ["/home/ada"], other)
    assert first.items() > own.items()
    assert list(checked_clusters(clusters)) == ["workstation", "try"]
    assert plan(host(1, **listing(first, second)))["clusters"] is None


@pytest.mark.parametrize(
    ("people", "shared", "said"),
    [
        (["ada"], [], "List the people under `people:`"),
        ({"Ada Lovelace": None}, [], "is not the name of a Unix account"),
        ({False: None}, [], "is not the name of a Unix account"),
        ({"root": None}, [], "root cannot be one of the people"),
        ({"ada": {"key": "x"}}, [], "only the keys admin and ssh_key"),
        ({"ada": {"admin": "false"}}, [], "write `admin: true`"),
        ({"ada": {"ssh_key": "~/.ssh/id_ed25519.pub"}}, [], "the one line of a .pub file"),
        ({"ada": None}, "/data", "as a list"),
        ({"ada": None}, ["/my data"], "with no space"),
    ],
)
def test_a_mistake_in_the_inventory_is_named(people, shared, said):
    [problem] = FILTERS["inventory_problems"](people, shared)
    assert said in problem
