"""Boosts trees across all the tasks. Each has the rows of one class, and the model learns them all."""

import json
import os
import socket

import numpy as np
import xgboost
from xgboost.tracker import RabitTracker


def main() -> None:
    rank, tasks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, port = socket.gethostbyname(os.environ["MASTER_ADDR"]), int(os.environ["MASTER_PORT"])
    if rank == 0:
        tracker = RabitTracker(n_workers=tasks, host_ip=host, port=port, sortby="task")
        tracker.start()
    meeting = {
        "dmlc_tracker_uri": host,
        "dmlc_tracker_port": port,
        "dmlc_task_id": str(rank),
        "dmlc_retry": 10,
    }
    with xgboost.collective.CommunicatorContext(**meeting):
        rows = xgboost.DMatrix(np.full((100, 1), rank), label=np.full(100, 10.0 * rank))
        model = xgboost.train({"eta": 0.5, "nthread": 1}, rows, num_boost_round=30)
    if rank == 0:
        tracker.wait_for()
        print(json.dumps({"result": model.predict(xgboost.DMatrix(np.arange(tasks)[:, None])).tolist()}))


if __name__ == "__main__":
    main()
