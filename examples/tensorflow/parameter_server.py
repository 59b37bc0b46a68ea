"""The chief has the workers fit y = 3 * x, with the weight kept on the parameter server."""

import json

import tensorflow as tf


def main() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type != "chief":
        # Muster stops these once the chief has finished.
        tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
        return
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weight = tf.Variable(0.0)

    @tf.function
    def step() -> None:
        strategy.run(lambda: weight.assign_sub(0.2 * (weight - 3.0)))

    for _ in range(100):
        coordinator.schedule(step)
    coordinator.join()
    print(json.dumps({"result": float(weight.numpy()), "kept_on": weight.device}))


if __name__ == "__main__":
    main()
