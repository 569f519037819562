"""Where the kernel under test comes from."""

from pathlib import Path
from types import ModuleType

from .. import kernel as own_kernel
from .contenders import describe

HUB_VERSION = 1


def load_kernel(source: str | None, trust_remote_code: bool) -> ModuleType:
    """This package's own kernel, or through `kernels` a local folder or a Hub id with an optional @revision."""
    if source is None:
        return own_kernel
    try:
        import kernels
    except ImportError as error:
        raise ValueError("--kernel needs the `kernels` package, which is not installed.") from error
    repository, _, revision = source.partition("@")
    try:
        if Path(source).is_dir():
            return kernels.get_local_kernel(Path(source).resolve())
        version = None if revision else HUB_VERSION
        return kernels.get_kernel(
            repository, revision=revision or None, version=version, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # The Hub's client has error types of its own.
        raise ValueError(f"Cannot load a kernel from the folder or Hub id {source!r}: {describe(error)}") from error
