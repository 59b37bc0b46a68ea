"""The names in an attempt's folder, through which the server and the nodes talk to each other.

The folder is STATE_FOLDER/accounts/ACCOUNT/KEY. One listing of it tells a node all that it has to know, since
most of its files are empty. It also has a folder for each node, with a folder for each task's log.
Running jobs outlast an upgrade, so these names and the fields of these files are stored data.
"""

CODE = "code.tar"
STOP = "stop "
"""From the server, followed by a grace. The shortest counts."""
TIME_LIMIT = "time-limit "
"""From the server, followed by seconds or `inf`. The longest counts."""
READY = "ready "
"""From a node, followed by its name: its tasks wait only for the other nodes."""

REPORT = "report.json"
"""In a node's folder: the state of its tasks."""
REPORT_BYTES = 2048
"""For each task. A report is padded to this, so that a full disk has room for the next."""
AGENT_OUTPUT = "agent.txt"
"""In a node's folder: what its Slurm job has printed, which is nothing unless the agent fails."""


def orders(node: str, restart: str = "") -> str:
    """From the server: tasks to run. They hold secrets, so the node removes them once it has read them."""
    return f"orders {node} {restart}"
