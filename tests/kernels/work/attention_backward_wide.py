import torch

from tests.kernels.work.attention import attention, every_attention_option, packed_attention
from tests.kernels.work.helpers import trained

WORK = {
    "train attention 512": trained(lambda: attention(1024, 512)),
    "train attention 512 fp32": trained(lambda: attention(1024, 512, dtype=torch.float32)),
    "train attention 512 options": trained(lambda: every_attention_option(1024, 512)),
    "train packed 512": trained(lambda: packed_attention(1024, 512)),
}
CORE = ("train attention 512",)
LENGTHS = {"train attention 512": trained(lambda n: attention(n, 512, keys=n))}
