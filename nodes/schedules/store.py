"""Profile files in ComfyUI's folders."""

import itertools
import os
import re
import uuid
from pathlib import Path

from .profile import MAX_BYTES, Profile

FOLDER = "int8_profiles"
NAME = re.compile(r"\w[\w .+()-]{0,79}")


def save(profile: Profile, root: Path, name: str) -> Path:
    """Writes a new numbered file under `root`, whole or not at all."""
    name = name.strip().removesuffix(".json")
    if not NAME.fullmatch(name):
        raise ValueError(
            f'name: "{name[:100]}" cannot be a file name. Use up to 80 letters, digits, spaces, dots and dashes, '
            "start with a letter or digit, and name no folder."
        )
    folder = root / FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("wb") as file:
            file.write(profile.to_json().encode())
            file.flush()
            os.fsync(file.fileno())
        paths = (folder / f"{name}_{number:05}.json" for number in itertools.count(1))
        return draft.replace(next(path for path in paths if not path.exists()))
    finally:
        draft.unlink(missing_ok=True)


def files(roots: dict[str, Path]) -> dict[str, Path]:
    """The stored profiles by the name that users pick. Only these are ever opened."""
    return {
        f"{label}/{path.name}": path
        for label, root in roots.items()
        for path in sorted((root / FOLDER).glob("*.json"))
        if path.is_file()
    }


def load(roots: dict[str, Path], name: str) -> Profile:
    path = files(roots).get(name)
    if path is None:
        places = " or ".join(f"{label}/{FOLDER}" for label in roots)
        raise ValueError(f'There is no profile "{name}". Put the file in ComfyUI\'s {places} folder, then refresh.')
    with path.open("rb") as file:
        return Profile.from_json(file.read(MAX_BYTES + 1), f'The profile "{name}"')
