"""Fits a line by gradient descent. It needs only Python, and resumes from its checkpoint."""

import json
import os
import random
from pathlib import Path

STEPS = 200

rate, seed = float(os.environ.get("LR", "0.1")), int(os.environ.get("SEED", "0"))
output = Path(os.environ.get("MUSTER_OUTPUT", "."))
checkpoint = output / "model.json"

noise = random.Random(seed)
points = [(x / 50, 3 * x / 50 + noise.gauss(0, 0.1)) for x in range(-50, 51)]
model = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "slope": 0.0}

while model["step"] < STEPS:
    errors = [(x, model["slope"] * x - y) for x, y in points]
    model["slope"] -= rate * 2 * sum(x * error for x, error in errors) / len(points)
    model |= {"step": model["step"] + 1, "loss": sum(error**2 for _, error in errors) / len(points)}
    if model["step"] % 50 == 0:
        # A job can be stopped at any moment, so a checkpoint replaces the last one whole.
        (draft := output / "model.draft").write_text(json.dumps(model) + "\n")
        draft.replace(checkpoint)
        print(f"step {model['step']}: loss {model['loss']:.4f}")
