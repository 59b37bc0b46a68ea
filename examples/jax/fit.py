"""Fits y = w * x across workers. Worker i has data with the slope i + 1, so together they find the mean."""

import json
import os

import jax
from jax.experimental.multihost_utils import process_allgather


def main() -> None:
    index = int(os.environ["PROCESS_ID"])
    jax.distributed.initialize(num_processes=int(os.environ["NUM_PROCESSES"]), process_id=index)
    gradient, weight = jax.grad(lambda weight: (weight - (index + 1)) ** 2), 0.0
    for _ in range(50):
        weight -= 0.2 * float(process_allgather(gradient(weight)).mean())
    print(json.dumps({"result": weight}))


if __name__ == "__main__":
    main()
