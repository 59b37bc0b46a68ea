"""The queue tree: its limits, who may use and change it, and the log of its edits."""
