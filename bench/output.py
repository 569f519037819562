"""The benchmark command's folder of results."""

from pathlib import Path

from . import tables
from .results import Results

RESULTS_FILE = "results.json"


def read(path: Path) -> Results:
    return Results.from_json(path.read_bytes(), str(path))


def open_folder(folder: Path, fresh: Results) -> Results:
    """The results to add to: those already in the folder, or `fresh`."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / RESULTS_FILE).exists():
        return fresh
    earlier = read(folder / RESULTS_FILE)
    if earlier.machine != fresh.machine:
        raise ValueError(f"{folder} holds results of another card or other versions. Choose another --output.")
    earlier.absent |= fresh.absent
    earlier.notes += fresh.notes
    return earlier


def save(results: Results, folder: Path) -> None:
    replace_text(folder / RESULTS_FILE, results.to_json())


def replace_text(path: Path, text: str) -> None:
    """In one step, so that an interrupt never leaves half a file."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def render(results: Results, folder: Path) -> str:
    """Write the Markdown report and the figures, and say what was written."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.md").write_text(tables.markdown(results), encoding="utf-8")
    try:
        from . import figures
    except ImportError:
        return f"Wrote report.md in {folder}. Figures need matplotlib: install it and run the `report` command."
    return f"Wrote {', '.join(['report.md', *(path.name for path in figures.save(results, folder))])} in {folder}."
