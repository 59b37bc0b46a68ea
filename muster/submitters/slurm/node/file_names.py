"""The names in an attempt's folder, through which the server and the nodes talk to each other.

STATE_FOLDER/accounts/ACCOUNT/KEY/ has CONTROL, CODE, and a folder for each node.
A node's folder has its ORDERS, its REPORT, and a folder for each task's log.
"""

CONTROL = "control.json"
"""From the server: the time limit, and the grace of a stop."""
CODE = "code.tar"
ORDERS = "orders-"
"""From the server: the start of the name of a file with tasks to run. The node removes it once read."""
REPORT = "report.json"
"""From the node: the state of its tasks."""
