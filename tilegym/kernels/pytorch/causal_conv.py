import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._layout import has_channels_last
from tilegym.kernels.pytorch.activation import activate
from tilegym.kernels.pytorch.common import reference, widened


@reference
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> Tensor:
    """A sum of shifted copies, in `[B,T,C]`. torch's own convolution would round fp32 to TF32."""
    (batch, channels, tokens), reach = x.shape, weight.shape[1] - 1
    past = x.new_zeros((batch, channels, reach)) if initial_state is None else initial_state
    joined = torch.cat((widened(past).mT[:, past.shape[2] - reach :], widened(x).mT), 1)
    total = joined[:, reach:] * weight[:, reach]
    documents = None if seq_idx is None else F.pad(document_starts(seq_idx).cumsum(1), (reach, 0))[..., None]
    for tap in range(reach):
        seen = joined[:, tap : tap + tokens]
        if documents is not None:
            seen = seen.where(documents[:, tap : tap + tokens] == documents[:, reach:], 0)
        total = total + seen * weight[:, tap]
    out = activate(total if bias is None else total + bias, activation).to(x.dtype)
    return out.contiguous().mT if has_channels_last(x) else out.mT.contiguous()


@reference
def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None
) -> Tensor:
    out = causal_conv1d(x, weight, bias, activation=activation, initial_state=conv_state, seq_idx=None)
    conv_state.copy_(torch.cat((widened(conv_state), widened(x)), 2)[:, :, x.shape[2] :])
    return out


def document_starts(seq_idx: Tensor) -> Tensor:
    """Whether each token has another number than the one before it. Before the first, the number is 0."""
    return seq_idx != F.pad(seq_idx, (1, 0))[:, :-1]
