"""Store a small run of the current format in tests/stored/, for later releases to open."""

import json
import shutil
from pathlib import Path

import pandas as pd

import tabular
from tabular.run.migrations import FORMAT_VERSION

STORED_DIRECTORY = Path(__file__).parent.parent / "tests" / "stored"
OPTIONS = json.loads((STORED_DIRECTORY / "format-1.json").read_text())["options"]
RECORDED_ROW_COUNT = 8
# These files contain the host name, or are regenerated.
EXCLUDED_FILE_PATTERNS = ("events.*", "report.html", ".tabular.lock")

frame = pd.read_csv(STORED_DIRECTORY / "rows.csv")
run_directory = STORED_DIRECTORY / f"format-{FORMAT_VERSION}"
shutil.rmtree(run_directory, ignore_errors=True)
model = tabular.train(frame, model_dir=run_directory, **OPTIONS)
probabilities = model.predict(frame[:RECORDED_ROW_COUNT]).probability_yes.tolist()
recorded = {"options": OPTIONS, "yes": probabilities}
run_directory.with_suffix(".json").write_text(json.dumps(recorded, indent=1))
shutil.rmtree(run_directory / "eval")
for pattern in EXCLUDED_FILE_PATTERNS:
    for path in run_directory.glob(pattern):
        path.unlink()
