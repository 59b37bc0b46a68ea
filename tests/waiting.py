import time

PATIENCE = 60


def eventually(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting. {explain()}"
        time.sleep(0.01)
    return result
