"""Fits y = w * x through the server. Worker i has data with the slope i + 1, so together they find the mean.

Every role runs this file. The scheduler and the server never get past the import.
"""

import json

import mxnet as mx


def main() -> None:
    store, weight = mx.kv.create("dist_sync"), mx.nd.zeros(1)
    store.init("weight", weight)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.2, rescale_grad=1 / store.num_workers))
    for _ in range(50):
        store.push("weight", 2 * (weight - (store.rank + 1)))
        store.pull("weight", out=weight)
    print(json.dumps({"result": float(weight.asscalar())}))


if __name__ == "__main__":
    main()
