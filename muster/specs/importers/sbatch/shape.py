"""Works out a script's nodes, and what each needs. Where Slurm may choose, it takes the fewest nodes."""

from typing import Any

from muster.specs.importers.sbatch import values
from muster.specs.importers.sbatch.options import Option, Options
from muster.specs.importers.sbatch.values import Devices
from muster.specs.quantities import CPU, GPU, MEMORY


def _rounded_up(total: int, parts: int) -> int:
    return -(-total // parts)


class Shape:
    """`role` is the job's one role, with a replica for each node. `tasks` goes into its `slurm` key."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.notes: list[str] = []
        self.causes: dict[str, Option | None] = {}
        """By field of the role, the option that decided it."""
        self._others = options.parsed("gres", values.generic_resources) or {}
        self._asked = self._gpu_requests()
        self._per_node = options.parsed("ntasks-per-node", values.count)
        self._ntasks = options.parsed("ntasks", values.count) or self._tasks_for_gpus()
        self.named_nodes = options.parsed("nodelist", values.node_list)
        self._nodes = self._node_count()
        if self.named_nodes and self._nodes > len(self.named_nodes):
            raise self._refuse(
                f"The script needs {self._nodes:,} nodes, and this names {len(self.named_nodes):,}. "
                "Slurm would add others, but Muster uses only the named ones. Name them all, or remove this.",
                "nodelist",
            )
        gpus = self._gpus_on_a_node()
        if (per_gpu := options.parsed("ntasks-per-gpu", values.count)) and not self._ntasks:
            self._ntasks = per_gpu * gpus * self._nodes or None
        cpus = self._cpus(gpus)
        memory = self._memory(cpus or 1, gpus)
        resources = {CPU: cpus, MEMORY: memory, GPU: gpus}
        resources |= {name: devices.number for name, devices in self._others.items()}
        self.causes |= {f"resources.{name}": options.get("gres") for name in self._others}
        self.role: dict[str, Any] = {
            "replicas": self._nodes,
            "resources": {name: amount for name, amount in resources.items() if amount},
            "gpu_model": self._model() if gpus else None,
        }
        self.tasks = {
            "ntasks": self._ntasks,
            "ntasks_per_node": self._per_node,
            "cpus_per_task": self._cpus_per_task,
            "gpus_per_task": self._gpus("gpus-per-task") or None,
        }

    def _gpu_requests(self) -> dict[str, Devices]:
        """By option. --gres counts as --gpus-per-node."""
        options, names = self._options, ("gpus", "gpus-per-node", "gpus-per-task")
        asked = {name: devices for name in names if (devices := options.parsed(name, values.gpus))}
        self.causes["resources.gpu"] = self.causes["gpu_model"] = options.last_of(*names)
        if of_gres := self._others.pop(GPU, None):
            differs = asked.get("gpus-per-node", of_gres).number != of_gres.number
            winner = options.one_of("gres", "gpus-per-node") if differs else options.get("gres")
            asked |= {"gpus-per-node": of_gres} if winner is options.get("gres") else {}
            self.causes["resources.gpu"] = self.causes["gpu_model"] = winner
        if (whole := options.get("exclusive")) and not whole.value and not asked:
            raise whole.error(
                "Under Slurm this gives the job all of a node's GPUs. Muster gives it what it asks for, "
                "so say how many with --gpus-per-node, which may be 0."
            )
        return asked

    def _gpus(self, option: str) -> int:
        return self._asked[option].number if option in self._asked else 0

    def _refuse(self, message: str, *names: str) -> Exception:
        option = self._options.last_of(*names)
        assert option
        return option.error(message)

    def _tasks_for_gpus(self) -> int | None:
        total, each = self._gpus("gpus"), self._gpus("gpus-per-task")
        return max(total // each, 1) if total and each and not self._per_node else None

    def _node_count(self) -> int:
        fewest, most = self._options.parsed("nodes", values.node_range) or (1, None)
        if self.named_nodes:
            # Slurm uses every named node, unless --nodes allows fewer.
            fewest = max(fewest, min(len(self.named_nodes), most or len(self.named_nodes)))
        needs = {"nodes": fewest}
        if self._ntasks and self._per_node:
            needs["ntasks"] = _rounded_up(self._ntasks, self._per_node)
        if self._gpus("gpus") and self._gpus("gpus-per-node"):
            needs["gpus"] = _rounded_up(self._gpus("gpus"), self._gpus("gpus-per-node"))
        cause = max(needs, key=needs.__getitem__)
        self.causes["replicas"] = self._options.get(cause) or self._options.get("nodelist")
        if most and needs[cause] > most:
            raise self._refuse(f"--{cause} needs {needs[cause]:,} nodes, which is more than this.", "nodes")
        if self._ntasks and self._ntasks < fewest and cause == "nodes":
            self.notes.append(f"As under Slurm, it gets no more nodes than its {self._ntasks:,} tasks.")
            return self._ntasks
        return needs[cause]

    @property
    def _tasks_on_a_node(self) -> int:
        return _rounded_up(self._ntasks, self._nodes) if self._ntasks else self._per_node or 1

    def _gpus_on_a_node(self) -> int:
        if (total := self._gpus("gpus")) % self._nodes:
            message = (
                f"Each node gets the same number, and {total:,} does not divide by {self._nodes:,} nodes."
            )
            raise self._refuse(message, "gpus")
        counts = {total // self._nodes, self._gpus("gpus-per-node")}
        counts.add(self._gpus("gpus-per-task") * self._tasks_on_a_node)
        if self._ntasks and (per_gpu := self._options.parsed("ntasks-per-gpu", values.count)):
            counts.add(_rounded_up(self._tasks_on_a_node, per_gpu))
        if len(different := sorted(counts - {0})) > 1:
            message = f"The options ask for both {different[0]:,} and {different[1]:,} GPUs on each node."
            names = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu")
            raise self._refuse(f"{message} Make them agree, or keep one.", *names)
        return max(counts)

    def _model(self) -> str | None:
        if len(models := {devices.model for devices in self._asked.values()} - {None}) > 1:
            message = "The options name different types of GPU. Name one."
            raise self._refuse(message, "gres", "gpus", "gpus-per-node", "gpus-per-task")
        return next(iter(models), None)

    @property
    def _cpus_per_task(self) -> int | None:
        option = self._options.one_of("cpus-per-task", "cpus-per-gpu")
        return option.parsed(values.count) if option and option.name == "cpus-per-task" else None

    def _cpus(self, gpus: int) -> int | None:
        """None if the script leaves it to the site, so that the cluster's own default applies."""
        options = self._options
        per_gpu = 0 if self._cpus_per_task else options.parsed("cpus-per-gpu", values.count) or 0
        least = options.parsed("mincpus", values.count) or 0
        cpus = max(self._tasks_on_a_node * (self._cpus_per_task or 1), per_gpu * gpus, least)
        named = options.last_of("cpus-per-task", "cpus-per-gpu", "mincpus")
        self.causes["resources.cpu"] = named or options.last_of("ntasks", "ntasks-per-node")
        return cpus if named or cpus > 1 or "mem-per-cpu" in options else None

    def _memory(self, cpus: int, gpus: int) -> str | None:
        if not (option := self._options.one_of("mem", "mem-per-cpu", "mem-per-gpu")):
            return None
        self.causes["resources.memory"] = option
        if not (times := {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}[option.name]):
            raise option.error("The job asks for no GPU. Add one, or use --mem.")
        if not (size := option.parsed(values.mebibytes) * times):
            self.notes.append(
                f"{option.place}: The job has no memory limit, but only the cluster's default is set aside "
                "for it. To be sure of more, name an amount."
            )
            return None
        return f"{size}Mi" if size % 1024 else f"{size // 1024}Gi"
