"""Fits y = w * x across workers. Worker i has data with the slope i + 1, so together they find the mean."""

import json

import tensorflow as tf


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    slope = strategy.cluster_resolver.task_id + 1.0
    with strategy.scope():
        weight = tf.Variable(0.0)

    def step() -> None:
        gradient = tf.distribute.get_replica_context().all_reduce("MEAN", 2 * (weight - slope))
        tf.distribute.get_replica_context().merge_call(
            lambda strategy, change: weight.assign_sub(strategy.experimental_local_results(change)[0]),
            args=(0.2 * gradient,),
        )

    for _ in range(50):
        strategy.run(step)
    print(json.dumps({"result": float(weight.numpy())}))


if __name__ == "__main__":
    main()
