"""Picks the best model of the jobs that it ran after."""

import json
import os
import shutil
from pathlib import Path

models = Path(os.environ["MUSTER_INPUTS"]).glob("*/model.json")
loss, best = min((json.loads(path.read_text())["loss"], path) for path in models)
shutil.copy(best, os.environ["MUSTER_OUTPUT"])
print(f"The best is {best.parent.name}, with a loss of {loss:.4f}.")
