"""What Muster does with a batch script, beyond what sbatch can be asked."""

import html
import io
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.models import Job
from muster.specs import tony_export
from muster.specs.errors import Refusal
from muster.specs.importers import read_jobs
from muster.specs.importers.sbatch.option_table import NAMES
from muster.specs.importers.sbatch.script import with_begin
from muster.specs.job import JobSpec
from muster.specs.limits import Limits
from muster.specs.yaml_parser import as_yaml, parse_document

EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm" / "train.sbatch"


def script(*lines):
    return "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in lines) + "sleep 1000\n"


def read(text, **keys):
    return read_jobs(parse_document(text.encode(), Limits()) | keys)[0]


def test_a_script_becomes_a_document():
    text = script(
        "-J train -p vision -t 1-12:00:00 -N2 --ntasks-per-node=4 -c3 --mem-per-cpu=2G",
        "--gpus-per-task=a100:1 --signal=B:USR1@90 --no-requeue --open-mode=append -o %x-%A_%a.out",
        "--array=1-5:2%2 --dependency=afterok:7_3,afterany:8 --export=ALL,LR=0.1 --chdir=/data --hold",
    )
    document = read(text, args=["--fast"]).document
    assert document == {
        "name": "train",
        "queue": "vision",
        "framework": "slurm",
        "time_limit": "36h",
        "hold": True,
        "after": ["7_3"],
        "after_end": ["8_*"],
        "sweep": {"grid": {"SLURM_ARRAY_TASK_ID": [1, 3, 5]}, "max_parallel": 2},
        "workdir": "/data",
        "env": {"LR": "0.1"},
        "args": ["--fast"],
        "roles": {
            "worker": {
                "replicas": 2,
                "resources": {"cpu": 12, "memory": "24Gi", "gpu": 4},
                "gpu_model": "a100",
            }
        },
        "slurm": {
            "ntasks_per_node": 4,
            "cpus_per_task": 3,
            "gpus_per_task": 1,
            "output": "%x-%A_%a.out",
            "append": True,
            "signal": {"name": "SIGUSR1", "before": 90, "to_script": True},
            "requeue": False,
            "script": text,
        },
    }
    assert JobSpec.parse(parse_document(as_yaml(document).encode(), Limits())) == JobSpec.parse(document)


def test_what_a_script_leaves_out_is_left_to_the_cluster():
    document = read(script("--gres=gpu:1 -n1 --mem=0")).document
    assert document["roles"] == {"worker": {"replicas": 1, "resources": {"gpu": 1}}}
    assert document["slurm"].keys() == {"script", "ntasks"}


@pytest.mark.parametrize(
    ("line", "replicas"),
    [("", 3), ("-N3", 3), ("-N1", 1), ("-N1-2", 2), ("-N2-8", 3), ("-n2", 2), ("-n6", 3)],
)
def test_a_script_gets_all_of_its_nodelist_unless_it_allows_fewer(line, replicas):
    document = read(script(f"-w gpu[09-10],gpu09,big {line}")).document
    assert document["nodes"] == ["gpu09", "gpu10", "big"]
    assert document["roles"]["worker"]["replicas"] == replicas


def test_a_script_from_windows_is_the_same_script():
    text = script("-J a", "--time 5")
    assert read("\ufeff" + text.replace("\n", "\r\n")).document == read(text).document


def test_a_script_in_another_encoding_is_refused_at_its_line():
    with pytest.raises(Refusal, match=r"^Line 3: This is not UTF-8"):
        parse_document(script("-N1", "-J é").encode("latin-1"), Limits())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-C a100", "Line 3, --constraint: Muster's nodes have no features."),
        ("-N2 -w node7", "Line 3, --nodelist: The script needs 2 nodes, and this names 1."),
        ("-n4 --ntasks-per-node=1 -w a,b", "Line 3, --nodelist: The script needs 4 nodes"),
        ("-w ./hosts", "Line 3, --nodelist: Muster reads no file"),
        ("-w gpu[3-1]", "Line 3, --nodelist: 'gpu[3-1]' has a malformed range."),
        ("--exclusive", "Line 3, --exclusive: Under Slurm this gives the job all"),
        ("-i data.txt", "Line 3, --input: A job has no standard input."),
        ("-m cyclic", "Line 3, --distribution: Muster numbers"),
        ("--gpu-bind=map_gpu:1,0", "Line 3, --gpu-bind: Muster divides"),
        ("-N2 -G3", "Line 3, --gpus: Each node gets the same number"),
        ("--gres=gpu:2 --gpus-per-node=4", "Line 3, --gpus-per-node: This cannot go with --gres."),
        ("--gres=shard:2", "Line 3, --gres: Muster has nothing like"),
        ("-d aftercorr:3", "Line 3, --dependency: Muster has no 'aftercorr'."),
        ("-d afterok:3?afterok:4", "Line 3, --dependency: Muster waits for all"),
        ("-d afternotok:3:4", "Line 3, --dependency: Muster takes one"),
        ("--signal=KILL@5", "Line 3, --signal: Muster cannot send 'KILL'."),
        ("-a 0-999999999", "Line 3, --array: An array has at most"),
        ("-D runs", "Line 3, --chdir: The job does not run where it was submitted"),
        ("-b 16:00", "Line 3, --begin: '16:00' has no time zone"),
        ("--tiem=5", "Line 3: sbatch has no option '--tiem'. Did you mean '--time'?"),
        ("hetjob", "Line 3: Muster does not run heterogeneous jobs."),
        ("-N1\n#PBS -l ngpus=1", "Line 4: sbatch reads #PBS"),
    ],
)
def test_what_would_run_differently_is_refused_with_its_line(line, words):
    with pytest.raises(Refusal) as refusal:
        read(script("-J a", line))
    assert str(refusal.value).startswith(words)


def test_a_stronger_source_undoes_what_the_script_says():
    text = script("-C a100 --mem-per-cpu=1G -d afterok:3")
    document = read(text, variables={"SBATCH_CONSTRAINT": ""}, options=["--mem=3G", "--dependency="]).document
    assert document["roles"]["worker"]["resources"]["memory"] == "3Gi"
    assert "after" not in document


def test_lines_that_change_nothing_become_notes():
    assert read(script("-A lab", "--qos=long") + "#SBATCH --gpus=8\n", variables={}).notes == [
        "Line 5: This is ignored, as sbatch ignores it: it follows the command on line 4.",
        "Line 2, --account; Line 3, --qos: This was not carried over. "
        "The queue decides a job's share and limits.",
    ]


def test_tasks_that_are_bound_to_no_gpu_see_them_all():
    document = read(script("-n2 --gpus-per-task=1 --gpu-bind=none")).document
    assert document["roles"]["worker"]["resources"]["gpu"] == 2
    assert "gpus_per_task" not in document["slurm"]


_VALUES = ["", "0", "1", "2", "3", "2-3", "gpu:2", "a:1", "1G", "12:00", "now+999999999weeks", "é", "'", "\\"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(NAMES)), st.sampled_from(_VALUES)), max_size=4))
def test_any_options_give_a_job_or_a_refusal(options):
    data = {"sbatch": script(*(f"--{name}={value}" for name, value in options))}
    try:
        spec = JobSpec.parse(read_jobs(with_begin(data, datetime.now(UTC)))[0].document)
    except Refusal as refusal:
        problems = refusal.problems
    else:
        assert spec.slurm.script == data["sbatch"]
        return
    assert all(problem.field for problem in problems)


def test_the_api_takes_a_script_and_keeps_its_notes(pool):
    job = pool.admin.ok("POST", "jobs/", script("-J a -t 90 --gres=gpu:2 --mail-type=END"))
    assert (job["name"], job["time_limit"], job["resources"]["gpu"]) == ("a", 5400, 2)
    assert job["notes"][0].startswith("Line 2, --mail-type: This was not carried over.")
    assert "it runs in an empty one" in job["notes"][1]


def test_the_example_is_a_sweep(pool):
    jobs = pool.admin.ok("POST", "jobs/", EXAMPLE.read_text())
    assert [job["spec"]["env"]["SLURM_ARRAY_TASK_ID"] for job in jobs] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("line", "opening", "ending"),
    [
        ("-p gpu", "Line 3, --partition: There is no queue", "set SBATCH_PARTITION."),
        ("--gres=gpu:9", "Line 3, --gres: ", ""),
        ("--gpus=h200:1", "Line 3, --gpus: ", ""),
        ("--mem=9T", "Line 3, --mem: ", ""),
        ("-c 999", "Line 3, --cpus-per-task: ", ""),
        ("-d afterok:99", "Line 3, --dependency: There is no job 99.", ""),
    ],
)
def test_the_server_names_the_line(pool, line, opening, ending):
    error = pool.admin.refused(422, "POST", "jobs/", script("-J a", line))
    assert error.startswith(opening)
    assert error.endswith(ending)


def test_a_held_script_never_starts_until_released(pool):
    held = script("--hold --array=0-1%1")
    assert pool.admin.ok("POST", "jobs/preview/", held)[0]["verdict"] == "waits"
    first, second = (job["id"] for job in pool.admin.ok("POST", "jobs/", held))
    pool.settle()
    assert pool.states(first, second) == ["queued", "queued"]
    assert "hold" not in pool.admin.ok("POST", f"jobs/{second}/release/")["spec"]
    pool.reach(second, "succeeded")
    assert pool.admin.state(first) == "queued"


def test_the_page_reads_a_pasted_script_in_the_typists_zone(pool):
    text = script("-J pasted --begin=2099-01-01T09:00")
    typed = {"yaml": text.replace("\n", "\r\n"), "zone": "Asia/Tokyo"}
    browser = pool.admin.browser()
    assert "runs in an empty one" in browser.post("/submit/", typed | {"action": "preview"}).text
    assert "2099-01-01T00:00:00+00:00" in html.unescape(
        browser.post("/submit/", typed | {"action": "form"}).text
    )
    assert browser.post("/submit/", typed).status_code == 302
    spec = Job.objects.get().spec
    assert (spec.name, spec.slurm.script) == ("pasted", text)
    assert spec.not_before == datetime(2099, 1, 1, tzinfo=UTC)


def test_the_page_opens_a_script(pool):
    file = io.BytesIO(("\ufeff" + script("-J opened")).encode())
    page = pool.admin.browser().post("/submit/", {"action": "open", "file": file}).text
    assert "#!/bin/bash\n#SBATCH -J opened\n" in page


def test_a_time_limit_is_written_as_for_slurm(pool):
    job = pool.admin.ok("POST", "jobs/", "name: a\ncommand: a\ntime_limit: 01:00:00\nroles: {w: }")
    assert job["time_limit"] == 3600
    assert pool.admin.ok("PATCH", f"jobs/{job['id']}/", {"time_limit": "1-12:00:00"})["time_limit"] == 129_600


def test_a_script_with_only_carriage_returns_is_not_one_long_line():
    with pytest.raises(Refusal, match="Unix line endings"):
        read_jobs({"sbatch": script("-N1").replace("\n", "\r")})


def test_tony_cannot_run_a_script():
    with pytest.raises(Refusal, match="TonY cannot run a Slurm script"):
        tony_export.render(JobSpec.parse(read(script("-N1")).document))
