"""A checkpoint's files, from a folder or from the Hugging Face Hub."""

import functools
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

from rpe_jax._errors import UsageError

_OFFLINE = "Without a network, download the model elsewhere and give its folder."


def require_extra(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"Pretrained models need {package}. In the project's folder: pip install '.[hub]'")


def fetch(name: str, file: str) -> Path | None:
    """One file of a folder, or of a model `OWNER/NAME[@REVISION]`. None if the model has no such file."""
    if os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 - pathlib's raise at odd names
        return Path(folder, file) if Path(folder, file).is_file() else None
    if os.path.lexists(folder):
        raise UsageError(f"{name} is not a folder. Name the one that holds config.json and model.safetensors.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name):
        raise UsageError(f"There is no folder {name}, and it is not a name such as facebook/dinov2-small either.")
    require_extra("huggingface_hub")
    return _download(name, file)


@functools.cache
def _download(name: str, file: str) -> Path | None:
    """Once a process, so that a run asks the Hub once, and never sees two versions of a file."""
    from huggingface_hub import errors, hf_hub_download

    model, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(model, file, revision=revision or None))
    except errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) in (401, 403, 404):
            raise _unknown(name) from error
        if _known_absent(model, file, revision or None):
            return None
        raise UsageError(
            f"There is no folder {name}, its {file} is not in the cache, and the Hub cannot be reached. {_OFFLINE}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise _unknown(name) from error
    except Exception as error:  # the Hub's HTTP client has errors of its own
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise _unknown(name) from error
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise UsageError(f"{file} of {name} could not be downloaded: {reason}. {_OFFLINE}") from error


def _known_absent(model: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(model, file, revision=revision), str | None)


def _unknown(name: str) -> UsageError:
    return UsageError(
        f"There is no folder {name}, and the Hugging Face Hub has no such model that you may read. Check the name, "
        "as in facebook/dinov2-small. A private or gated model needs `hf auth login`."
    )


def fetch_json(name: str, file: str) -> dict[str, Any] | None:
    if (path := fetch(name, file)) is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Replace it with a complete copy.") from error
