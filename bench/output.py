"""The benchmark command's folder of results."""

import dataclasses
from pathlib import Path

from . import tables
from .results import Results
from .saving import replace_text

RESULTS_FILE = "results.json"
LISTS = ("notes", "first_calls", "rows")


def read(path: Path) -> Results:
    return Results.from_json(path.read_bytes(), str(path))


class ResultsFile:
    """Adds a run's results to those that earlier runs, or others at the same time, have put in a folder."""

    def __init__(self, folder: Path, own: Results) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._own = folder / RESULTS_FILE, own
        self._saved = dict.fromkeys(LISTS, 0)  # how many entries of each are in the file
        self._stored = self._read()

    @property
    def results(self) -> Results:
        """The file as it was last read, and what this run has not yet saved there."""
        stored, own = self._stored, self._own
        lists = {name: getattr(stored, name) + getattr(own, name)[saved:] for name, saved in self._saved.items()}
        # A card check's verdict does not cover the rows that are added here.
        return dataclasses.replace(stored, absent=stored.absent | own.absent, verdict=None, **lists)

    def save(self) -> None:
        replace_text(self.path, self._merged_json)
        self._stored, self._saved = self.results, {name: len(getattr(self._own, name)) for name in LISTS}

    def _merged_json(self) -> str:
        self._stored = self._read()
        return self.results.to_json()

    def _read(self) -> Results:
        stored = read(self.path) if self.path.exists() else Results(self._own.machine, self._own.baseline)
        if stored.machine != self._own.machine:
            folder = self.path.parent
            raise ValueError(f"{folder} holds results of another card or other versions. Choose another --output.")
        return stored


def render(results: Results, folder: Path) -> str:
    """Write the Markdown report and the figures, and say what was written."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.md").write_text(tables.markdown(results), encoding="utf-8")
    try:
        from . import figures
    except ImportError:
        return f"Wrote report.md in {folder}. Figures need matplotlib: install it and run the `report` command."
    return f"Wrote {', '.join(['report.md', *(path.name for path in figures.save(results, folder))])} in {folder}."
