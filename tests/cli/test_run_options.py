"""What the options of `muster run` and `muster rerun` make of a job, without a server."""

import pytest

from muster.cli.command_notes import note_surprises
from muster.cli.flags import echo_bare_time
from muster.cli.rerun import changes_for
from muster.cli.run_options import RunOptions
from muster.specs import frameworks
from muster.specs.errors import Malformed
from muster.specs.job import JobSpec
from muster.specs.merge_patch import patched


def rerun(document, command=None, **options):
    stored = frameworks.prepare(JobSpec.parse({"name": "j", "command": "train"} | document))[0].as_data()
    changes = changes_for(stored, command, RunOptions(**options))
    return frameworks.prepare(JobSpec.parse(patched(stored, changes)))[0]


def sizes(spec):
    return {name: (role.replicas, role.max_replicas) for name, role in spec.roles.items()}


def test_only_what_is_given_changes():
    role = {"resources": {"gpu": 1, "memory": "1Gi"}, "limits": {"memory": "1Gi"}, "env": {"A": "role"}}
    document = {"roles": {"w": role}, "env": {"B": "b"}, "retries": 2, "priority": 3, "after": [1]}
    new = rerun(document, memory="2Gi", env=["A=new"], priority=0, after=[""], setup="uv sync")
    assert (new.env, new.retries, new.priority, new.after) == ({"A": "new", "B": "b"}, 2, 0, None)
    assert (new.setup, new.roles["w"].env) == ("uv sync", {})
    assert new.task_size("w", {})["gpu"] == rerun(document).task_size("w", {})["gpu"]
    assert new.task_limits("w", {})["memory"] == 2**31


def test_a_rerun_keeps_replaces_or_drops_its_nodes():
    document = {"roles": {"w": {}}, "nodes": ["a", "b"]}
    changed = (rerun(document, node=typed).nodes for typed in (None, ["c", "d[1-2]"], [""]))
    assert list(changed) == [["a", "b"], ["c", "d1", "d2"], None]


@pytest.mark.parametrize(
    ("framework", "roles", "with_port"),
    [
        ("ray", ["head", "worker"], {"head", "worker"}),
        ("spark", ["driver", "executor"], {"driver", "executor"}),
        ("mxnet", ["scheduler", "server", "worker"], {"worker"}),
    ],
)
def test_a_port_goes_to_the_roles_that_get_it_in_run(framework, roles, with_port):
    document = {"framework": framework, "roles": {name: {} for name in roles}, "command": ["python", "a.py"]}
    new = rerun(document, port=["board"])
    assert {name for name, role in new.roles.items() if "board" in (role.ports or ())} == with_port


def test_a_new_command_replaces_that_of_each_worker():
    document = {"command": ["a"], "args": ["x"], "framework": "pytorch"}
    new = rerun(document | {"roles": {"master": {"command": "own"}, "worker": {}}}, ["b"])
    assert [new.argv(role) for role in new.roles] == [["b"], ["b"]]


@pytest.mark.parametrize(
    ("framework", "roles", "options", "expected"),
    [
        ("pytorch", {"master": 1, "worker": 1}, {"workers": 4}, {"master": (1, None), "worker": (3, None)}),
        ("pytorch", {"master": 1, "worker": 1}, {"workers": 1}, {"master": (1, None)}),
        ("pytorch", {"worker": 2}, {"max_workers": 4}, {"worker": (2, 4)}),
        ("xgboost", {"master": 1}, {"workers": 3}, {"master": (1, None), "worker": (2, None)}),
        ("generic", {"w": 2}, {"workers": 3}, {"w": (3, None)}),
        ("generic", {"w": 2}, {"framework": "xgboost"}, {"master": (1, None), "worker": (1, None)}),
        ("tensorflow", {"worker": 1, "ps": 2}, {"workers": 3}, {"worker": (3, None), "ps": (2, None)}),
    ],
)
def test_workers_count_as_in_run(framework, roles, options, expected):
    roles = {name: {"replicas": count} for name, count in roles.items()}
    assert sizes(rerun({"framework": framework, "roles": roles}, **options)) == expected


def test_an_elastic_job_stays_elastic_below_its_most():
    document = {"framework": "pytorch", "roles": {"worker": {"max_replicas": 4, "resize_after": "1m"}}}
    assert sizes(rerun(document, workers=2)) == {"worker": (2, 4)}
    assert sizes(rerun(document, workers=6)) == {"worker": (6, None)}


def test_what_is_unclear_is_refused():
    with pytest.raises(Malformed, match="which of a, b are the workers"):
        rerun({"roles": {"a": {}, "b": {}}}, gpu="1")
    with pytest.raises(Malformed, match="Say how the 2 workers relate"):
        rerun({"roles": {"worker": {}}}, workers=2)


def test_a_batch_script_is_rerun_with_its_arguments():
    script = {"script": "#!/bin/sh\ntrue"}
    document = {
        "command": None,
        "framework": "slurm",
        "slurm": script,
        "args": ["x"],
        "roles": {"worker": {}},
    }
    new = rerun(document, time="2h")
    assert (new.slurm.script, new.args, new.time_limit) == (script["script"], ["x"], 7200)
    with pytest.raises(Malformed, match="muster sbatch"):
        rerun(document, ["other"])


@pytest.mark.parametrize(
    ("typed", "said"),
    [("90", "90 seconds (1m 30s)."), ("5", "5 seconds. For"), ("5m", ""), ("0", ""), ("x", "")],
)
def test_a_bare_time_is_echoed(capsys, typed, said):
    echo_bare_time(typed)
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


@pytest.mark.parametrize(
    ("command", "noted"),
    [
        ("bash x", True),
        ("/bin/sh -e x a", True),
        ("bash -o pipefail x", True),
        ("./x", True),
        ("cat x", False),
        ("bash plain x", False),
        ("bash missing", False),
    ],
)
def test_a_batch_script_is_pointed_to_sbatch(capsys, tmp_path, monkeypatch, command, noted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x").write_bytes(b"#!/bin/bash\r\n#SBATCH --gpus=1\r\n")
    (tmp_path / "plain").write_text("#!/bin/bash\n##SBATCH --gpus=1\n")
    note_surprises(command.split(), {})
    assert ("muster sbatch" in capsys.readouterr().err) == noted
