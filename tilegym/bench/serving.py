"""The contests of what a server's users wait for: the first token, and many requests at once. Both are in wall time."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilegym.bench.contest import Contest
from tilegym.bench.generation import check_fast
from tilegym.bench.models import in_fp32, load_model, twin
from tilegym.bench.timer import Batch, wall_us
from tilegym.transformers import patch

FIRST_TOKEN_ROW = "generate/Qwen2-7B-first-token"
BATCH_ROW = "generate/Qwen2-7B-batch-512"
REQUESTS, SHORTEST, LONGEST, NEW_TOKENS = 512, 16, 512, 128

_CHECKED_REQUESTS = 16


def first_token_contest() -> Contest:
    stock = load_model("Qwen2-7B")
    ours, prompt = patch(twin(stock)), torch.randint(stock.config.vocab_size, (1, 128), device=stock.device)

    def generate(model: Any, **options: Any) -> Any:
        return model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1, pad_token_id=0, **options
        )

    def logits(model: Any) -> Tensor:
        outputs = [
            generate(model, output_logits=True, return_dict_in_generate=True) for _ in range(3)
        ]  # then it replays
        check_fast(ours)
        return outputs[-1].logits[0]

    return Contest(
        FIRST_TOKEN_ROW,
        "auto",
        ours,
        {"stock": lambda: stock},
        logits,
        exact=in_fp32(twin(stock))(prompt, use_cache=False).logits[:, -1],
        pytorch=stock(prompt, use_cache=False).logits[:, -1],
        batch_of=lambda model: Batch(functools.partial(generate, model), 1),
        rounds=30,
        clock=wall_us,
    )


def batch_contest() -> Contest:
    """A call's time, manager and prefill included, for each new token."""
    stock = load_model("Qwen2-7B")
    ours, exact = patch(twin(stock)), in_fp32(twin(stock))
    lengths = torch.randint(SHORTEST, LONGEST + 1, (REQUESTS,)).tolist()
    prompts = [torch.randint(stock.config.vocab_size, (length,)).tolist() for length in lengths]

    def answers(model: Any, count: int) -> list[list[int]]:
        from transformers import GenerationConfig

        config: Any = GenerationConfig
        results = model.generate_batch(
            prompts[:count], config(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1), progress_bar=False
        )
        check_fast(ours)
        tokens = [result.generated_tokens for result in results.values()]
        if list(map(len, tokens)) != [NEW_TOKENS] * count:
            raise RuntimeError(next(filter(None, (x.error for x in results.values())), "some tokens are missing"))
        return tokens

    def judged(model: Any) -> Tensor:
        pairs = zip(prompts, answers(model, _CHECKED_REQUESTS), strict=False)
        return torch.cat([nearness(logits_after(exact, *x), torch.tensor(x[1], device=stock.device)) for x in pairs])

    texts = [(x, torch.randint(stock.config.vocab_size, (NEW_TOKENS,)).tolist()) for x in prompts[:_CHECKED_REQUESTS]]
    pytorch = torch.cat([nearness(logits_after(exact, *x), logits_after(stock, *x).argmax(1)) for x in texts])
    return Contest(
        BATCH_ROW,
        "auto",
        ours,
        {"stock": lambda: twin(stock)},
        judged,
        exact=torch.ones_like(pytorch),
        pytorch=pytorch.to(stock.dtype),
        batch_of=lambda model: Batch(
            functools.partial(answers, model, REQUESTS), REQUESTS * NEW_TOKENS, model is not ours
        ),
        rounds=3,
        clock=wall_us,
    )


def logits_after(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    text = torch.tensor([prompt + answer[:-1]], device=model.device)
    return model(text, logits_to_keep=len(answer), use_cache=False).logits[0]


def nearness(logits: Tensor, chosen: Tensor) -> Tensor:
    """Rounding makes texts part, so each token is judged by how near its exact logit is to the best."""
    return logits.gather(1, chosen[:, None])[:, 0] / logits.amax(1)
