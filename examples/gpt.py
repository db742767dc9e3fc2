"""A short GPT that learns the bytes of a text. Its one line from tilegym is the import of `F`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import tilegym.nn.functional as F  # in place of torch.nn.functional

BYTES, HEAD_DIM = 256, 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_gain, self.mlp_gain = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(F.rms_norm(x, x.shape[-1:], self.attention_gain))
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)  # each [batch, heads, tokens, HEAD_DIM]
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(F.rms_norm(x, x.shape[-1:], self.mlp_gain))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.head = nn.Linear(width, BYTES)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return self.head(F.layer_norm(x, x.shape[-1:], self.gain, self.bias))


def train(model: GPT, text: Tensor, steps: int, batch: int) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    windows = text.unfold(0, model.positions.num_embeddings + 1, 1)
    for step in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,))]
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


@torch.no_grad()
def sample(model: GPT, tokens: Tensor, length: int) -> str:
    for _ in range(length):
        logits = model(tokens[None, -model.positions.num_embeddings :])[0, -1]
        tokens = torch.cat((tokens, torch.multinomial(F.softmax(logits / 0.7, dim=-1), 1)))
    return bytes(tokens.tolist()).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's language reference)")
    for name, default in {"steps": 300, "batch": 16, "layers": 2, "heads": 2, "context": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text: expected a file, got {arguments.text}")
    data = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    if min(arguments.steps, arguments.batch, arguments.layers, arguments.heads, arguments.context) < 1:
        parser.error("expected positive numbers")
    if len(data) <= arguments.context:
        parser.error(f"--text: expected more than {arguments.context} bytes, got {len(data)}")
    torch.manual_seed(0)
    text = torch.tensor(list(data), device="cuda" if torch.cuda.is_available() else "cpu")
    model = GPT(arguments.layers, arguments.heads * HEAD_DIM, arguments.context).to(text.device)
    train(model, text, arguments.steps, arguments.batch)
    print(sample(model, text[:16], 200))


if __name__ == "__main__":
    main()
