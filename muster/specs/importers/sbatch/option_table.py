"""Every option of sbatch, and what Muster does with it."""

from collections.abc import Mapping


def _each(names: str, words: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), words)


CONVERTED = frozenset(
    """
    array begin chdir clusters cpus-per-gpu cpus-per-task dependency distribution error exclusive export
    gpu-bind gpus gpus-per-node gpus-per-task gres hold ignore-pbs input job-name mem mem-per-cpu mem-per-gpu
    mincpus no-requeue nodelist nodes ntasks ntasks-per-gpu ntasks-per-node open-mode output partition requeue
    signal time
    """.split()  # noqa: SIM905
)
FOR_THE_COMMAND = frozenset(
    {"help", "parsable", "quiet", "test-only", "usage", "verbose", "version", "wait", "wrap"}
)
NOTED: Mapping[str, str] = {
    **_each("account qos wckey mcs-label", "The queue decides a job's share and limits."),
    **_each("mail-type mail-user", "Choose where you hear of your jobs with `muster notify`."),
    **_each("nice priority", "The queue decides the order of its jobs."),
    **_each("comment extra", "Muster keeps it in the script."),
    **_each("reservation", "A job uses the room that is booked for its owner or its queue."),
    **_each("time-min", "The job gets all of its --time."),
    **_each("acctg-freq profile", "Muster samples every job's usage."),
    **_each("kill-on-invalid-dep", "A job whose dependency can no longer be met is always cancelled."),
    **_each("no-kill wait-all-nodes", "A job's nodes start and stop together."),
    **_each("get-user-env propagate", "A job that runs in place has your variables and limits."),
    **_each("overcommit oversubscribe", "Each task is counted with its own CPUs."),
    **_each(
        "contiguous delay-boot exclude network prefer reboot segment spread-job switches tmp use-min-nodes",
        "Muster chooses nodes by their GPUs, CPUs and memory.",
    ),
    **_each(
        "core-spec cpu-freq gpu-freq gres-flags hint mem-bind ntasks-per-core ntasks-per-socket power "
        "thread-spec threads-per-core",
        "Muster does not bind tasks to cores, or tune the hardware.",
    ),
}
"""Options that cannot change a job's result, each with the reason for leaving it out."""
REFUSED: Mapping[str, str] = {
    **_each(
        "constraint batch cluster-constraint",
        "Muster's nodes have no features. Name a GPU model as in --gres=gpu:a100:1, and remove this.",
    ),
    **_each("nodefile", "Muster reads no file of nodes. Name them in --nodelist."),
    **_each("licenses", "Muster does not count licenses. Remove this."),
    **_each("bb bbf", "Muster has no burst buffers. Copy the files in the script."),
    **_each("container container-id", "Muster runs no OCI bundles. Start the container in the script."),
    **_each("deadline", "Muster does not drop a job that would end late. Remove this."),
    **_each("export-file", "Set the variables before you submit, or name them in --export."),
    **_each("uid gid", "A job runs as its owner. Remove this."),
    **_each("oom-kill-step resv-ports stepmgr", "Muster does not manage job steps in this way. Remove this."),
    **_each(
        "cores-per-socket extra-node-info gpus-per-socket sockets-per-node",
        "Muster does not know a node's sockets. Use --ntasks-per-node, --cpus-per-task and --gpus-per-node.",
    ),
    **_each("ntasks-per-tres tres-bind tres-per-task", "Use --cpus-per-task and --gpus-per-task."),
}
SYNONYMS = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node"}
NAMES = CONVERTED | FOR_THE_COMMAND | NOTED.keys() | REFUSED.keys() | SYNONYMS.keys()

WITHOUT_VALUE = frozenset(
    """
    contiguous help hold ignore-pbs no-requeue overcommit oversubscribe parsable quiet reboot requeue
    spread-job stepmgr test-only usage use-min-nodes verbose version wait
    """.split()  # noqa: SIM905
)
VALUE_OPTIONAL = frozenset(
    {"exclusive", "get-user-env", "nice", "no-kill", "oom-kill-step", "propagate", "resv-ports"}
)
"""Their value is only ever in the same word, as in --nice=5."""


def _pairs(text: str) -> dict[str, str]:
    return {key: name for key, _, name in (pair.partition("=") for pair in text.split())}


LETTERS = _pairs(
    """
    a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint d=dependency D=chdir e=error
    F=nodefile G=gpus h=help H=hold i=input J=job-name k=no-kill L=licenses m=distribution M=clusters n=ntasks
    N=nodes o=output O=overcommit p=partition q=qos Q=quiet s=oversubscribe S=core-spec t=time v=verbose
    V=version w=nodelist W=wait x=exclude
    """
)
VARIABLES = {
    f"SBATCH_{suffix}": name
    for suffix, name in _pairs(
        """
        ACCOUNT=account ARRAY_INX=array BATCH=batch BURST_BUFFER=bb CLUSTERS=clusters CONSTRAINT=constraint
        CONTAINER=container CPUS_PER_GPU=cpus-per-gpu DISTRIBUTION=distribution ERROR=error
        EXCLUSIVE=exclusive EXPORT=export GPUS=gpus GPUS_PER_NODE=gpus-per-node
        GPUS_PER_SOCKET=gpus-per-socket GPUS_PER_TASK=gpus-per-task GPU_BIND=gpu-bind GRES=gres
        IGNORE_PBS=ignore-pbs INPUT=input JOB_NAME=job-name MEM_PER_CPU=mem-per-cpu MEM_PER_GPU=mem-per-gpu
        MEM_PER_NODE=mem NO_REQUEUE=no-requeue OPEN_MODE=open-mode OUTPUT=output PARTITION=partition QOS=qos
        REQUEUE=requeue RESERVATION=reservation SIGNAL=signal TIMELIMIT=time TRES_BIND=tres-bind
        TRES_PER_TASK=tres-per-task WAIT=wait
        """
    ).items()
}
"""The variables that stand for options. Those for tuning the hardware are left out."""
