"""Sums the squares below a number, in one task for each slot, and says which devices the tasks were given."""

import json
import sys
from collections.abc import Iterable, Iterator

from pyspark import BarrierTaskContext, SparkContext


def sum_squares(numbers: Iterable[int]) -> Iterator[tuple[int, dict[str, list[str]]]]:
    task = BarrierTaskContext.get()
    # All the tasks run at once, so no two can have had the same device.
    task.barrier()
    yield sum(n * n for n in numbers), {kind: found.addresses for kind, found in task.resources().items()}


def main() -> None:
    with SparkContext() as spark:
        slots = int(spark.getConf().get("spark.cores.max") or spark.defaultParallelism)
        parts = (
            spark.parallelize(range(int(sys.argv[1])), slots).barrier().mapPartitions(sum_squares).collect()
        )
    print(json.dumps({"result": sum(total for total, _ in parts), "devices": [seen for _, seen in parts]}))


if __name__ == "__main__":
    main()
