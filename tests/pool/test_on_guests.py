"""docs/pool.md from top to bottom, with real Ansible over ssh. Each test goes on from the one before."""

import json
import re
import time

import pytest

from tests.pool.guests import make_network, patiently
from tests.pool.lab import ADA, REPOSITORY, Lab

pytestmark = pytest.mark.timeout(5400)
# No driver answers here. So a card that a process may open gives ENXIO, and any other is denied.
OPEN_CARDS = "for n in 0 1; do cat /dev/nvidia$n 2>&1 | grep -q 'No such device' && echo opens-$n; done; true"
UNTIL_TOLD = "until ls ~ | grep -q go-on; do sleep 2; done; echo went-on"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    make_network()
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.set_up()
        yield lab


def test_what_is_in_the_way_is_named_before_any_machine_changes(lab):
    lab.sh("muster run -- sh -c 'echo from-before; echo 42 >$MUSTER_OUTPUT/result'")
    running = lab.start("", "sleep 9000")
    run = lab.play()
    assert run.status
    assert set(run.changed.values()) == {0}
    assert "On box2, ada has the uid 1002. Run `usermod --uid 1001 ada`." in run.printed
    assert "On box2, /home/ada has files, such as notes" in run.printed
    assert f"The Muster on box1 has 1 unfinished job(s), such as job {running}." in run.printed
    lab.sh(f"muster cancel {running}; muster wait {running} || true")
    lab.boxes[1].sh("groupmod --gid 1001 ada; usermod --uid 1001 ada")


def test_one_command_makes_the_pool_and_a_second_changes_nothing(lab):
    assert all(lab.apply("-e", "move_aside=true").values())
    assert lab.apply() == {"box1": 0, "box2": 0, "box3": 0}


def test_the_machines_agree_and_keep_their_own_files(lab):
    box1, box2, box3 = lab.boxes[:3]
    assert box2.sh("cat /home/ada.local/notes", "ada") == "mine\n"
    assert box3.sh("echo shared >file; stat --file-system --format %T .", "bob") == "nfs\n"
    assert box1.sh("cat file", "bob") == "shared\n"
    assert "Permission denied" in box3.ssh("cat /home/bob/file", "ada").stdout
    for box in (box1, box2, box3):
        assert box.sh("getent ahostsv4 $(hostname)").split()[0] == box.address
    assert abs(float(box3.sh("date +%s")) - time.time()) < 60
    exported = set(re.findall(r"(\S+)\(", box1.sh("exportfs -s")))
    assert exported == {box2.address, box3.address}
    lab.sh("sudo -Hu muster muster doctor", "root")


def test_the_workstations_jobs_keep_their_logs_and_outputs_and_can_be_rerun(lab):
    assert "from-before" in lab.sh("muster logs 1")
    lab.sh("mkdir old; cd old; muster download 1; grep -r 42 .")
    lab.sh("muster rerun 1")


def test_a_job_runs_in_place_as_its_owner_within_its_limits(lab):
    lab.sh(f"mkdir -p code; cat >code/look <<'END'\nid -un; pwd; hostname; {OPEN_CARDS}\nEND", "bob")
    printed = lab.sh("cd code; muster run --gpu 1 --gpu-model 4090 -- sh look", "bob")
    assert "bob\n/home/bob/code\nbox2\n" in printed
    assert re.findall(r"opens-\d", printed) == ["opens-1"]
    hog = "muster run --node box3 --memory 200Mi -- python3 -c 'b\"x\" * 900_000_000'"
    assert "memory" in (done := lab.boxes[0].ssh(hog, "bob")).stdout
    assert done.returncode


def test_an_upload_arrives_and_its_outputs_come_back(lab):
    script = "muster run --node box3 --upload -- sh -c 'cp sent $MUSTER_OUTPUT/back'"
    lab.sh(f"mkdir -p /tmp/project; cd /tmp/project; echo 43 >sent; {script}")
    job = json.loads(lab.sh("muster jobs --json --limit 1"))[0]["id"]
    lab.sh(f"mkdir -p back; cd back; muster download {job}; grep -r 43 .")


def test_pytorch_trains_on_two_nodes(lab):
    for box in lab.boxes[:3]:
        box.sh(
            "mkdir -p /packages; mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 packages /packages"
        )
    lab.boxes[0].put(REPOSITORY / "examples/pytorch/train.py")
    lab.sh("cp /tmp/train.py .; python3 -m venv --without-pip env")
    lab.sh("echo /packages >$(echo env/lib/*/site-packages)/torch.pth")
    run = "muster run --workers 2 --cpu 2 --memory 1500Mi --framework pytorch -e STEPS=20 -- python train.py"
    lab.sh(f". env/bin/activate; {run}")
    job = json.loads(lab.sh("muster jobs --json --limit 1"))[0]["id"]
    assert len({task["node"] for task in lab.job(job)["tasks"]}) == 2
    logs = (lab.sh(f"muster logs {job} --task worker-{rank}") for rank in range(2))
    first, second = (json.loads(re.search(r'\{"rank".*\}', log)[0]) for log in logs)
    assert (first["rank"], second["rank"], first["weights"]) == (0, 1, second["weights"])


def test_a_job_can_be_entered_and_cancelled(lab):
    job = lab.start("--node box2", "trap 'echo saved; exit' TERM; sleep 9000 & wait")
    assert lab.sh(f"muster exec {job} -- hostname") == "box2\n"
    lab.sh(f"muster cancel {job}; muster wait {job} || true")
    assert (lab.job(job)["state"], "saved" in lab.sh(f"muster logs {job}")) == ("cancelled", True)


def test_a_job_runs_in_an_image_that_is_on_the_nodes_own_disk(lab):
    make = "mkdir -p /tmp/image/bin; cd /tmp/image; cp /bin/busybox bin; ln -sf busybox bin/sh; touch marker"
    lab.boxes[2].sh(
        f"{make}; tar -c . | podman import --quiet - localhost/tiny:1",
        "bob",
    )
    lab.sh(
        "muster run --node box3 --image localhost/tiny:1 -- sh -c 'test -e /marker && echo 44 >made'", "bob"
    )
    lab.sh("test ! -e .local/share/containers/storage/overlay-images/images.json", "bob")
    assert lab.sh("cat made", "bob") == "44\n"


def test_jobs_survive_a_new_machine_a_new_person_and_an_upgrade(lab):
    box4 = lab.boxes[3]
    lab.boot(box4)
    box4.finish_installing()
    box4.sh(ADA.format(uid=1001) + "rm -r /opt/muster")
    # This time the admin is one of the people, so her home on box4 moves while she is logged in.
    for box in lab.boxes:
        box.sh("echo 'ada ALL = (ALL) NOPASSWD: ALL' >/etc/sudoers.d/ada")
    jobs = [lab.start(f"--node {node}", UNTIL_TOLD) for node in ("box1", "box2")]
    for box in lab.boxes[:3]:
        box.sh("echo earlier >/opt/muster/installed")
    lab.inventory_size, lab.people["cy"] = 4, lab.with_key
    lab.apply("--user=ada", "-e", "move_aside=true")
    assert box4.sh("cat /home/ada.local/notes", "ada") == "mine\n"
    # box4 has two cores, and the job gets one.
    assert "cy\nbox4\n2\n" in lab.sh("muster run --node box4 -- sh -c 'id -un; hostname; nproc'", "cy")
    assert "not permitted to use this partition" in box4.ssh("srun true").stdout
    lab.sh("touch go-on")
    for job in jobs:
        assert lab.sh(f"muster wait {job} >/dev/null 2>&1; muster logs {job}") == "has-started\nwent-on\n"
        assert len(lab.job(job)["attempts"]) == 1


def test_a_node_that_reboots_comes_back_with_its_gpus_and_its_job_runs_again(lab):
    job = lab.start("--gpu 1 --gpu-model A100", f"[ -e rebooted ] || sleep 9000; {OPEN_CARDS}")
    lab.sh("touch rebooted")
    lab.boxes[1].reboot()
    patiently(lambda: lab.job(job)["state"] in ("succeeded", "failed"))
    assert [attempt["outcome"] for attempt in lab.job(job)["attempts"]] == ["node_lost", "succeeded"]
    assert "opens-0\n" in lab.sh(f"muster logs {job}")
