"""A family for a type of model that has no file: one of transformers' long tail, remote code, or a user's own.

Each class is compared with its namesake in the families that we know. A part is offered to the self-check only if the
code that it would stand in for keeps to their vocabulary, and the self-check then has the last word.
"""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationMixin, PreTrainedModel

from tilegym._originals import admit_module, code_digests, function_in, is_checked
from tilegym.engine.layers import Decoder
from tilegym.transformers import layers, mlps, rope
from tilegym.transformers.family import HEADS, Family, no_window, window_by_layer, window_everywhere
from tilegym.transformers.forwards import Forward
from tilegym.transformers.generation.obstacles import NO_REMEDY, RESTORE_CODE, Obstacle
from tilegym.transformers.generation.reader import Reader
from tilegym.transformers.rebinding import replace_globals
from tilegym.transformers.twin import in_a_clean_thread
from tilegym.transformers.vocabulary import count_reads, vocabulary_of

_KNOWN = {"llama": "Llama", "mistral": "Mistral", "qwen3": "Qwen3", "mixtral": "Mixtral"}  # with their prefixes
_HEAD_ENDINGS = re.compile(r"(For[A-Z]\w+|LMHeadModel|Decoder)$")

_CASTS = {"torch", "to", "float", "float32", "dtype", "type_as"}
_NORM = _CASTS | {"weight", "eps", "variance_epsilon", "_norm", "pow", "square", "mean", "rsqrt", "keepdim", "dim"}
_NORM |= {"**"}
_ROPE = _CASTS | {"unsqueeze", "rotate_half", "cat", "stack", "flatten", "repeat_interleave", "shape", "dim", "chunk"}
_ROPE |= {"//"}
_MLPS: tuple[tuple[Forward, set[str]], ...] = (
    (mlps.gated_mlp, {"gate_proj", "up_proj", "down_proj", "act_fn"}),
    (mlps.gated_mlp, {"gate_proj", "up_proj", "down_proj", "activation_fn"}),
    (mlps.joined_mlp, {"gate_up_proj", "down_proj", "activation_fn", "chunk", "dim"}),
)
# What `eager_attention_forward` has in the families that scale by default, or cap their scores.
_SCORES = {"size", "head_dim", "**", "-0.5", "tanh", "type"} | _CASTS
_SCORES_ARGUMENTS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout", "softcap", "kwargs"}
_PLAIN_ATTENTION = re.compile(r"None|eager|sdpa|flex_attention|flash_attention_\d")
_FOR_THE_ENGINE = ("rms_norm", "rope", "attention", "mlp")
_KIND_OF_PART = dict.fromkeys(("rope", "attention", "masks"), "Attention")
_KIND_OF_PART |= {"mlp": "MLP", "moe": "Experts", "residual": "DecoderLayer"}


class Inferred(Family):
    is_inferred = True

    def __init__(self, name: str, head: Any) -> None:
        self.name, self.head, self._found = name, head, dict[tuple[str, ...], list[Any]]()
        # Not the home of `forward` itself, which another library may have replaced.
        self._modeling = next(kind.__module__ for kind in head.__mro__ if "forward" in vars(kind))
        own = next(kind for kind in head.__mro__ if kind.__module__ == self._modeling)
        self.prefix = _HEAD_ENDINGS.sub("", own.__name__)
        admit_module(self._modeling)
        reasons = {"rms_norm": self._infer_norm(), "rope": self._infer_rope(), "mlp": self._infer_mlp()}
        reasons |= {"attention": self._doubt_scores(), "moe": self._doubt_experts(), "masks": self._doubt_masks()}
        reasons |= {"residual": self._doubt("DecoderLayer"), "fused_loss": self._doubt_head()}
        reasons |= dict.fromkeys(("gated_norm", "recurrence"), "no family's file describes it")
        reasons["fast_generate"] = self._infer_engine(reasons)
        self.doubts = {part: reason for part, reason in reasons.items() if reason is not None}
        self.joins_projections = self._is_attention_familiar = self._doubt("Attention") is None
        self.has_uniform_layers = "fast_generate" not in self.doubts
        self._digests = code_digests(*(kind for kinds in self._found.values() for kind in kinds))
        replace_globals("rope", {} if reasons["rope"] else dict([self.rotation]), self._modeling)

    @property
    def modeling(self) -> str:
        return self._modeling

    def head_for(self, model: nn.Module) -> tuple[type, Any]:
        configs = (getattr(module, "config", None) for module in model.modules())
        return self.head, next(config for config in configs if isinstance(config, self.head.config_class))

    def class_of(self, module: nn.Module, *kinds: str) -> type | None:
        return next((kind for kind in self._classes(*kinds) if isinstance(module, kind)), None)

    def obstacle(self, part: str, module: Any) -> str | None:
        """All the code in the model's own module counts as original, but our doubts are of the code that we read."""
        if not is_checked(type(module), self._digests):
            return f"the code of {type(module).__name__} is not that which we compared with Llama's"
        if part != "attention" or self._is_attention_familiar:
            return None
        # A model's own kernel may read keywords that the eager attention ignores, such as the blocks to attend to.
        name = module.config._attn_implementation
        return None if _PLAIN_ATTENTION.fullmatch(str(name)) else f"{name!r} may take what the eager attention does not"

    def unchecked_parts(self, ran: Collection[type]) -> dict[str, str]:
        forwards = {getattr(kind, "forward", None) for kind in ran}
        kinds = ((part, kind) for part, name in _KIND_OF_PART.items() for kind in self._classes(name))
        return {part: f"the self-check never ran {x.__name__}" for part, x in kinds if x.forward not in forwards}

    def read_decoder(self, read: Reader) -> Decoder:
        """What it calls itself has to be known too: it does so within a graph, and on any share of the tokens."""
        body = read.body
        for module in (read.model, body, body.rotary_emb):
            if reason := self.obstacle("fast_generate", module):
                raise Obstacle(reason, RESTORE_CODE)
        if type(body.embed_tokens) is not nn.Embedding:
            raise Obstacle(f"its embedding is a {type(body.embed_tokens).__name__}", NO_REMEDY)
        if body.training:
            raise Obstacle("the model is in training mode, and no file says where it has dropout", "call model.eval()")
        return super().read_decoder(read)

    def _classes(self, *kinds: str) -> list[Any]:
        """Only those that the twin runs: the text's where there are two, and its own head."""
        if kinds not in self._found:
            names = vars(sys.modules[self._modeling])
            found = (names.get(f"{self.prefix}Text{kind}") or names.get(self.prefix + kind) for kind in kinds)
            own = [kind for kind in found if isinstance(kind, type) and kind.__module__ == self._modeling]
            self._found[kinds] = [x for x in own if not x.__name__.endswith(HEADS) or issubclass(self.head, x)]
        return self._found[kinds]

    def _function(self, name: str) -> Any:
        return function_in(vars(sys.modules[self._modeling]).get(name))

    def _doubt(self, kind: str) -> str | None:
        return _beyond(self._classes(kind), _known_vocabulary(kind))

    def _doubt_head(self) -> str | None:
        return _beyond(self._classes(*HEADS), _known_vocabulary("ForCausalLM"))

    def _doubt_experts(self) -> str | None:
        if not all(hasattr(kind.forward, "__wrapped__") for kind in self._classes("Experts")):
            return "it does not use transformers' experts interface"
        return self._doubt("Experts")

    def _infer_norm(self) -> str | None:
        kinds = self._classes("RMSNorm")
        if reason := _beyond(kinds, _NORM):
            return reason
        found = {in_a_clean_thread(functools.partial(_matching_norm, kind)) for kind in kinds}
        if None in found or len(found) > 1:
            return "it is no RMSNorm that we know"
        self.norm = next(filter(None, found), self.norm)
        return None

    def _infer_rope(self) -> str | None:
        stock = self._function(self.rotation[0])
        if stock is None or not any(self.rotation[0] in vocabulary_of(kind) for kind in self._classes("Attention")):
            return f"its attention does not call {self.rotation[0]}"
        if reason := _beyond([stock], _ROPE):
            return reason
        if (ours := in_a_clean_thread(functools.partial(_matching_rope, stock))) is None:
            return "it turns the features in a way that we do not know"
        self.rotation = (self.rotation[0], ours)
        return None

    def _infer_mlp(self) -> str | None:
        for ours, names in _MLPS:
            if all(vocabulary_of(kind) == names for kind in self._classes("MLP")):
                self.mlp = ours
                return None
        return _beyond(self._classes("MLP"), _MLPS[0][1]) or "it has no gate"

    def _doubt_scores(self) -> str | None:
        eager, kinds = self._function("eager_attention_forward"), self._classes("Attention")
        if eager is None or not all({"ALL_ATTENTION_FUNCTIONS", "get_interface"} <= vocabulary_of(x) for x in kinds):
            return "it does not use transformers' attention interface"
        if unknown := inspect.signature(eager).parameters.keys() - _SCORES_ARGUMENTS:
            return f"its attention takes {min(unknown)}, which ours does not"
        return _beyond([eager], _known_vocabulary("eager_attention_forward") | _SCORES)

    def _doubt_masks(self) -> str | None:
        """Our masks are compact, so they have to pass untouched from their builder to our attention."""
        models, passers = self._classes("Model"), self._classes("DecoderLayer", "Attention")
        if len(passers) != 2 or any(count_reads(kind, "attention_mask") != 1 for kind in passers):
            return "its layers may read the mask themselves"
        if not all(map(_hands_keywords_on, (*models, *passers))):
            return "its layers take no keywords for packed documents"
        # A head that calls `model.decoder`, as OPT's does, goes past the module in which we find the documents.
        if vocabulary_of(self.head) & {"model", "decoder"} != {"model"} or any(
            "create_recurrent_attention_mask" in vocabulary_of(kind) for kind in models
        ):
            return "it is not laid out as Llama is"
        return self._doubt_scores()

    def _infer_engine(self, reasons: dict[str, str | None]) -> str | None:
        """It reads a model as Llama, Mistral or Qwen3."""
        kinds = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "RotaryEmbedding", "MLP", "RMSNorm")
        if any(len(self._classes(kind)) != 1 for kind in kinds) or self._classes("Experts"):
            return "no family's file describes its layers to the engine"
        if reason := next(filter(None, (*map(self._doubt, kinds[:-1]), *map(reasons.get, _FOR_THE_ENGINE))), None):
            return reason
        if self.rotation[1] is not rope.by_halves:
            return "no family's file describes its RoPE to the engine"
        own = [base for base in self.head.__mro__ if base.__module__ == self._modeling]
        if changed := {name for base in own for name in vars(base) if callable(vars(GenerationMixin).get(name))}:
            return f"it has a {min(changed)} of its own"
        masks = vocabulary_of(self._classes("Model")[0])
        slides = "create_sliding_window_causal_mask" in masks
        self.window = window_by_layer if "layer_types" in masks else window_everywhere if slides else no_window
        self.norms_heads = "q_norm" in vocabulary_of(self._classes("Attention")[0])
        return None


def infer_family(model: nn.Module) -> Family | None:
    """That of the first language model within it."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and (head := _language_model_of(module)) is not None:
            return _inferred(module.config.get_text_config().model_type, head)
    return None


_inferred = functools.cache(Inferred)


def _language_model_of(model: Any) -> type | None:
    """The class of its twin."""
    text = model.config.get_text_config()
    if text is model.config and isinstance(model, GenerationMixin) and not text.is_encoder_decoder:
        return type(model)
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING and not model.config.is_encoder_decoder:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
    return type(model) if type(model).__name__.endswith(HEADS) and not model.config.is_encoder_decoder else None


@functools.cache
def _known_vocabulary(kind: str) -> set[str]:
    names = set[str]()
    for family, prefix in _KNOWN.items():
        own = vars(importlib.import_module(f"transformers.models.{family}.modeling_{family}"))
        if (code := own.get(prefix + kind, own.get(kind))) is not None:
            names |= vocabulary_of(code)
    return names


def _beyond(codes: Iterable[Any], known: set[str]) -> str | None:
    for code in codes:
        if unknown := {name for name in vocabulary_of(code) - known if not name.endswith("OutputWithPast")}:
            return f"{getattr(code, '__name__', 'it')} uses {', '.join(sorted(unknown)[:3])}, which we would leave out"
    return None


def _hands_keywords_on(kind: Any) -> bool:
    keywords = inspect.getfullargspec(inspect.unwrap(kind.forward)).varkw
    return keywords is not None and count_reads(kind, keywords) > 0


def _agree(ours: Callable[..., Any], stock: Callable[..., Any], *arguments: Any) -> bool:
    try:
        torch.testing.assert_close(ours(*arguments), stock(*arguments), rtol=0.02, atol=0.02)
    except Exception:  # the stock code may want other arguments
        return False
    return True


def _matching_norm(kind: Any) -> Forward | None:
    """A weight that is wider than the input shows where the stock code rounds."""
    norm: Any = object.__new__(kind)
    nn.Module.__init__(norm)
    norm.weight, norm.eps, norm.variance_epsilon = torch.linspace(0.5, 2, 8), 0.5, 0.5
    x, candidates = torch.linspace(-1, 2, 8)[None].bfloat16(), (layers.llama_norm, layers.olmo_norm, layers.gemma_norm)
    return next((ours for ours in candidates if _agree(ours, kind.forward, norm, x)), None)


def _matching_rope(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    """Each of ours is tried on tables in the layout that it expects."""
    heads, angles = torch.linspace(-1, 2, 48).view(1, 2, 3, 8), torch.linspace(0.3, 9, 12).view(1, 3, 4)
    twice, doubled = angles.repeat(1, 1, 2), angles.repeat_interleave(2, -1)
    layouts = {rope.by_halves: twice, rope.by_pairs: twice, rope.by_doubled_pairs: doubled}
    for ours, table in (layouts | {rope.by_narrow_tables: angles}).items():
        if _agree(ours, stock, heads, -heads, table.cos(), table.sin()):
            return ours
    return None
