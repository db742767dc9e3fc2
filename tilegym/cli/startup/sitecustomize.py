"""`tilegym run` puts this folder on PYTHONPATH, so every Python 3 below it starts here, in any environment.

It imports nothing but `os` and `sys`, which Python has loaded already, until the program makes a transformers model.
"""

import os
import sys

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from typing import Any

_MODELS = "transformers.modeling_utils"
_is_missing = False


class _Watcher:
    """An import hook that finds no module itself, and only notes when transformers' base class is defined."""

    is_searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _MODELS or self.is_searching:
            return None
        self.is_searching = True  # another hook may ask all the others in turn, as this one does
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            _watch(spec.loader)
        return spec


def _watch(loader: "Any") -> None:
    execute = loader.exec_module

    def exec_module(module: "Any") -> None:
        execute(module)
        if module.__name__ == _MODELS:  # a loader may serve many modules
            _wrap(module.PreTrainedModel)

    loader.exec_module = exec_module


def _wrap(base: "Any") -> None:
    import functools

    def then_patch(name: str, function: "Any") -> "Any":
        @functools.wraps(function)
        def wrapper(owner: "Any", *args: "Any", **kwargs: "Any") -> "Any":
            result = function(owner, *args, **kwargs)
            model = owner if name == "post_init" else result[0] if isinstance(result, tuple) else result
            _patch(model, name == "from_pretrained")
            return result

        return wrapper

    base.post_init = then_patch("post_init", base.post_init)
    for name in ("from_pretrained", "_from_config"):
        setattr(base, name, classmethod(then_patch(name, getattr(base, name).__func__)))


def _patch(model: "Any", is_loaded: bool) -> None:
    global _is_missing
    if _is_missing:
        return
    try:
        from tilegym.transformers.loading import patch_new_model
    except Exception as error:  # another environment may lack tilegym, or have a package that it cannot work with
        _is_missing = True
        if sys.stderr is not None:
            print("tilegym: models stay stock, as", sys.executable, "cannot import it:", repr(error), file=sys.stderr)
    else:
        patch_new_model(model, is_loaded)


def _run_the_hidden_sitecustomize() -> None:
    """The user or the system may have one too. It also gets the `sys.path` that it would have had."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is running this file looks it up at its end


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_the_hidden_sitecustomize()
