"""Reading the config of the model that a command names."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilegym._files import BadInput
from tilegym.transformers.patching import check_transformers_version

MODEL_HELP = "a Hub name, a folder or a shape such as Qwen2-7B; only its config is read"


@contextlib.contextmanager
def config_of(name: str) -> Iterator[Any]:
    """What fails in reading it, or in building a model from it within the block, is bad input."""
    try:
        check_transformers_version()
        from tilegym.bench.models import load_config

        _check_place(name)
        config = load_config(name)
        yield config
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].removeprefix("model: ")
        raise BadInput(f"{name or repr(name)}: {cause}") from error
    except Exception as error:  # transformers meets a bad setting with whichever error its code runs into
        cause = " ".join(str(error).split())
        raise BadInput(f"{name}: cannot build a model from its config: {type(error).__name__}: {cause}") from error
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        print(f"tilegym: {name} is quantised, but this command takes it as if it were not", file=sys.stderr)


def _check_place(name: str) -> None:
    """transformers reports these as a bad Hub name, or as a config with no `model_type`."""
    from huggingface_hub.utils import validate_repo_id

    from tilegym.cases.models import SHAPES

    path = Path(name)
    if name in SHAPES:
        return
    if not name or not path.exists():
        try:
            validate_repo_id(name)
        except ValueError as error:
            raise ValueError("there is no such folder, and it is no name on the Hub") from error
    elif path.is_dir() and not (path / "config.json").exists():
        is_adapter = (path / "adapter_config.json").exists()
        raise ValueError("this is an adapter; name its base model" if is_adapter else "this folder has no config.json")
