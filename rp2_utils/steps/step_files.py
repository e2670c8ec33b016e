"""`--step FILE.py:NAME`: steps from a Python file."""

import hashlib
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.options.declared import UserStep
from rp2_utils.steps.user_function import FAILURES


class StepFiles:
    """Runs each file once, however many of its steps are named."""

    def __init__(self) -> None:
        self._modules: dict[Path, types.ModuleType] = {}

    def steps(self, reference: str) -> Iterator[UserStep]:
        file, _, name = reference.strip().rpartition(":")
        path = Path(file).expanduser().absolute()
        if not name.isidentifier() or not path.is_file():
            raise UsageError(
                f"steps: {reference!r} is not a file and a name in it. Write rules.py:NAME."
            )
        if path not in self._modules:
            self._modules[path] = _run(path)
        found: Any = getattr(self._modules[path], name, None)
        steps = found if isinstance(found, list | tuple) else [found]
        if not all(isinstance(step, UserStep) for step in steps):
            known = [
                key for key, one in vars(self._modules[path]).items() if isinstance(one, UserStep)
            ]
            raise UsageError(
                f"steps: {name} in {path} is not a Keep, Edit or Annotate, or a list of them."
                + (f" These are: {', '.join(known)}." if known else f" Write {name} = Keep(...).")
            )
        yield from steps


def _run(path: Path) -> types.ModuleType:
    module = types.ModuleType(f"rp2_steps_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    # Its code then travels to the workers, which may not see the file.
    cloudpickle.register_pickle_by_value(module)
    if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Rp2Error:
        raise
    except FAILURES as error:
        lines = [
            one.lineno
            for one in traceback.extract_tb(error.__traceback__)
            if one.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(
            f"steps: {place}: {type(error).__name__}: {error}. Mend the file."
        ) from error
    return module
