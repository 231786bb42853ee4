"""Writing results so that a failure leaves the earlier ones."""

import json
import tempfile
from pathlib import Path


def save_text(path: Path, text: str) -> None:
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix="bagjit-partial-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def save_json(path: Path, value: object) -> None:
    save_text(path, json.dumps(value, indent=1))
