"""Profile files in ComfyUI's folders."""

import os
import re
import sys
import unicodedata
import uuid
from pathlib import Path

from .profile import MAX_BYTES, Profile

FOLDER = "int8_profiles"
# An empty list would leave the widget without a value, and get ComfyUI's message in place of ours.
NONE_YET = "(none saved yet)"
MAX_NAME_BYTES = 240  # 80 letters of most scripts, and room for the number within a file system's 255
MAX_PATH = 259 if sys.platform == "win32" else 4095  # in UTF-16 units, unless long paths were turned on
FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]')
# Windows takes a name for a device if the part before its first dot is one of these.
DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9\u00b9\u00b2\u00b3]) *\.", re.IGNORECASE)


def file_stem(name: str) -> str:
    """The typed name as it starts a file's name. The rules are Windows' everywhere, so that files can be shared."""
    name = unicodedata.normalize("NFC", name).strip().removesuffix(".json")
    if found := FORBIDDEN.search(name):
        cause = f"it holds {found[0]!r}. Name no folder, and leave that character out"
    elif not name or name.startswith("."):
        cause = "it is empty or starts with a dot"
    elif len(name.encode()) > MAX_NAME_BYTES:
        cause = "it is too long"
    elif found := DEVICE.match(name):
        cause = f'Windows reserves "{found[1]}" before a dot. Use a dash in place of the dot'
    else:
        return name
    raise ValueError(f"{name[:100]!r} cannot be a file name: {cause}.")


def save(profile: Profile, root: Path, name: str) -> Path:
    """Writes a new numbered file under `root`, whole or not at all."""
    stem, folder = file_stem(name), root / FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = [folder / f"{uuid.uuid4().hex}.tmp"]
    try:
        with unfinished[0].open("wb") as file:
            file.write(profile.to_json().encode())
            file.flush()
            os.fsync(file.fileno())
        unfinished.append(_claim(folder, stem))
        unfinished[0].replace(unfinished[1])
        return unfinished.pop()
    finally:
        for path in unfinished:
            path.unlink(missing_ok=True)


def _claim(folder: Path, stem: str) -> Path:
    """Makes an empty file with the first free number, in one step, since another ComfyUI may share the folder."""
    while len(stem) > 1 and _units(folder.absolute() / f"{stem}_00001.json") > MAX_PATH:
        stem = stem[:-1]  # rather than lose a calibration
    number = 1
    while True:
        path = folder / f"{stem}_{number:05}.json"
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            number += 1


def _units(path: Path) -> int:
    return len(str(path).encode("utf-16-le", "surrogatepass")) // 2


class Saves:
    """What this process has saved, so that a file is written again if it is deleted, and only then."""

    def __init__(self) -> None:
        self._paths: dict[tuple[Path, str, int], Path] = {}
        self._lost = 0

    def save(self, profile: Profile, root: Path, name: str) -> Path:
        self.count_lost()
        if (key := (root, name, hash(profile.to_json()))) not in self._paths:
            self._paths[key] = save(profile, root, name)
        return self._paths[key]

    def count_lost(self) -> int:
        """It never falls, so it can be a part of a cache key."""
        kept = {key: path for key, path in self._paths.items() if path.is_file()}
        self._paths, self._lost = kept, self._lost + len(self._paths) - len(kept)
        return self._lost


def files(roots: dict[str, Path]) -> dict[str, Path]:
    """The stored profiles by the name that users pick. Only these are ever opened."""
    return {
        f"{label}/{path.name}": path
        for label, root in roots.items()
        for path in sorted((root / FOLDER).glob("*.json"))
        if path.is_file()
    }


def load(roots: dict[str, Path], name: str) -> Profile:
    stored = files(roots)
    if (path := stored.get(name)) is None:
        places = " or ".join(f"{label}/{FOLDER}" for label in roots)
        choose = f'Press R to refresh the list, and choose one, such as "{next(iter(stored), "")}".'
        add = f"Put the file in ComfyUI's {places} folder, then press R."
        if name == NONE_YET:
            raise ValueError(f"No profile is chosen. {choose if stored else add}")
        raise ValueError(f'There is no profile "{name}". {add}')
    with path.open("rb") as file:
        return Profile.from_json(file.read(MAX_BYTES + 1), f'The profile "{name}"')
