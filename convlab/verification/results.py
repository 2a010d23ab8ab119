"""The result of a probe, and its cache: one JSON file for each, in the compiled kernels' directory."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from convlab import settings
from convlab.devices import Device, driver

#: Part of every key. Increment it when the probes become stricter, so that everything is verified again.
PROBE_VERSION = 2

logger = logging.getLogger("convlab")


class VerificationResult(NamedTuple):
    """The default values mean that the probe passed."""

    failure: str | None = None  #: why the code must not run
    propagates_nan: bool = False  #: it is accurate, but propagates NaN outside the receptive field
    is_defect: bool = True  #: False for a failure by design: partial sums that are rounded to a half type
    is_persistent: bool = True  #: False for a failure that another process may not have


#: The results that are not on disk, so that this process does not repeat their probes.
_unsaved: dict[Path, VerificationResult] = {}


def get_path(device: Device, key: object) -> Path:
    """The file of the result for this GPU and driver. The repr of `key` identifies the code."""
    machine = device.gpu and (device.gpu, driver.get_cuda_version())
    digest = hashlib.sha256(repr((PROBE_VERSION, machine, key)).encode()).hexdigest()
    return settings.get_cache_directory() / "kernels" / f"{digest[:32]}.json"


def load_result(path: Path) -> VerificationResult | None:
    """The cached result; None if there is none, or its file is corrupt."""
    if path in _unsaved:
        return _unsaved[path]
    try:
        return VerificationResult._make(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def save_result(path: Path, result: VerificationResult) -> None:
    """Cache `result`. A partly written file is not valid JSON, so writers need no lock."""
    try:
        if result.is_persistent:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result))
            return
    except OSError as error:
        logger.debug("the verification result is not saved to %s: %s", path, error)
    _unsaved[path] = result


def log_result(result: VerificationResult, name: str, subject: object, make_repro: Callable[[], str]) -> None:
    """Log the result for the code called `name` on `subject`. A defect is a warning, with a repro script."""
    if result.failure and result.is_defect:
        message = "%s failed verification, and will not run: %s.\n%s\nThis script reproduces it:\n\n%s"
        logger.warning(message, name, result.failure, subject, make_repro())
    else:
        logger.debug("%s was verified on %s: %s", name, subject, result)
