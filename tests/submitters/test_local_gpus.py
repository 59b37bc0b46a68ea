import os
import pwd
import socket

import psutil
import pynvml
import pytest

from tests.nvml import failing_with
from tests.submitters.support import OnCluster, printed_processes

ME = pwd.getpwuid(os.getuid()).pw_name
NO_SUCH_PID = 2**22 + 1


def users(harness):
    return [device.external_user for node in harness.submitter.nodes() for device in node.devices]


@pytest.mark.usefixtures("cards")
class TestGpus(OnCluster):
    def test_the_machine_is_one_node_with_its_gpus_by_uuid(self, harness):
        [node] = harness.submitter.nodes()
        assert (node.name, node.capacity["memory"]) == (socket.gethostname(), psutil.virtual_memory().total)
        assert [(d.kind, d.address, d.model, d.declared) for d in node.devices] == [
            ("gpu", f"GPU-{letter}", "NVIDIA A100", False) for letter in "abcd"
        ]

    @pytest.mark.parametrize(
        "code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED]
    )
    def test_no_driver_is_no_fault(self, harness, monkeypatch, code):
        monkeypatch.setattr(pynvml, "nvmlInit", failing_with(code))
        [node] = harness.submitter.nodes()
        assert (node.up, node.devices, node.note) == (True, [], "")

    def test_a_broken_driver_is_noted_until_it_is_mended(self, harness, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(pynvml, "nvmlInit", failing_with(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
            [node] = harness.submitter.nodes()
            assert node.note.startswith(
                "NVML cannot list the GPUs: RM has detected an NVML/RM version mismatch"
            )
            assert not node.note.endswith("..")
        [node] = harness.submitter.nodes()
        assert (len(node.devices), node.note) == (4, "")

    def test_a_lost_or_partitioned_gpu_is_left_out_and_the_others_keep_their_addresses(self, harness, cards):
        cards[0].fault, cards[2].mig = pynvml.NVML_ERROR_GPU_IS_LOST, True
        [node] = harness.submitter.nodes()
        assert [device.address for device in node.devices] == ["GPU-b", "GPU-d"]
        assert node.note == "GPU 0 is left out: GPU is lost. GPU 2 is left out: MIG is not supported."

    @pytest.mark.parametrize("display_server", ["Xorg", "gnome-remote-desktop-daemon"])
    def test_a_colleague_takes_a_gpu_and_a_display_server_does_not(
        self, harness, cards, outsider, display_server
    ):
        cards[0].pids, cards[1].pids = [outsider("python"), outsider("python3")], [outsider(display_server)]
        assert users(harness) == [ME, "", "", ""]
        cards[0].pids = []
        assert users(harness) == ["", "", "", ""]

    def test_our_own_task_and_its_daemon_are_not_outsiders(self, harness, cards):
        key = harness.start("echo $$; (setsid sh -c 'echo $$; exec sleep 600' &); sleep 600").gang.key
        cards[2].pids = [process.pid for process in printed_processes(harness, key, 2)]
        assert users(harness) == ["", "", "", ""]

    def test_a_process_that_cannot_be_seen_still_takes_the_gpu(self, harness, cards):
        cards[3].pids = [NO_SUCH_PID]
        assert users(harness) == ["", "", "", "unknown"]

    def test_a_gpu_that_cannot_list_its_processes_is_usable(self, harness, monkeypatch):
        unsupported = failing_with(pynvml.NVML_ERROR_NOT_SUPPORTED)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", unsupported)
        assert users(harness) == ["", "", "", ""]

    def test_declared_devices_are_numbered_across_nodes_and_still_watched(self, cluster, cards, outsider):
        cards[1].pids = [outsider("python")]
        harness = cluster(nodes=[{"name": "n", "count": 2, "resources": {"cpu": 4, "gpu": 1, "fpga": 1}}])
        assert {
            node.name: [(d.kind, d.address, d.external_user) for d in node.devices]
            for node in harness.submitter.nodes()
        } == {"n-0": [("gpu", "0", ""), ("fpga", "0", "")], "n-1": [("gpu", "1", ME), ("fpga", "1", "")]}
