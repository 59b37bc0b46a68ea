"""Picks the best model of the jobs that it ran after."""

import json
import os
import shutil
from pathlib import Path

models = Path(os.environ["MUSTER_INPUTS"]).glob("*/model.json")
best = min(models, key=lambda path: json.loads(path.read_text())["loss"])
shutil.copy(best, os.environ["MUSTER_OUTPUT"])
print(f"The best is {best.parent.name}: {best.read_text()}")
