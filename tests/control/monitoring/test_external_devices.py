"""Devices in outside use, on a back end that only counts them."""

from dataclasses import replace

from control.monitoring import observer
from muster.submitters.simulated import SimulatedSubmitter
from tests.support.documents import cluster, job


def test_a_mark_moves_to_a_free_device_of_the_same_model(make_pool, monkeypatch):
    monkeypatch.setattr(observer, "NODE_SECONDS", 0)
    monkeypatch.setattr(SimulatedSubmitter, "picks_devices", True)
    pool = make_pool(cluster("simulated", nodes=1))
    [node] = pool.submitter.nodes()
    models = ("a100", "a100", "t4", "t4")
    devices = [replace(device, model=model) for device, model in zip(node.devices, models, strict=True)]
    monkeypatch.setattr(pool.submitter, "nodes", lambda: [replace(node, devices=list(devices))])
    pool.observe()
    document = job(gpu=1)
    document["roles"]["worker"]["gpu_model"] = "a100"
    pool.run(document, "running")

    def shown():
        return pool.admin.get("nodes/")["results"][0]["devices"]

    taken = next(index for index, device in enumerate(shown()) if device["jobs"])
    devices[taken] = replace(devices[taken], external_user="bob")
    pool.observe()
    assert [device["user"] == "bob" for device in shown()] == [taken == 1, taken == 0, False, False]
