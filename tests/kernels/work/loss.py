import torch

from tests.kernels.work.helpers import empty, serve, trained
from tilegym import ops


def losses(tokens, classes=49152, **options):
    target = torch.zeros(tokens, dtype=torch.int64)
    serve(ops.cross_entropy, empty(tokens, classes), target, **options)
    serve(ops.fused_linear_cross_entropy, empty(tokens, 8), empty(classes, 8), target, **options)


def per_token(tokens, classes=49152, softcap=None, betas=(0.5,)):
    """With a trained head, and with a frozen one."""
    x, target = empty(tokens, 8), torch.zeros(tokens, dtype=torch.int64)
    for weight in (empty(classes, 8), empty(classes, 8).detach()):
        serve(ops.fused_linear_log_probs, x, weight, target, softcap=softcap, return_entropy=weight.requires_grad)
        for beta in betas:
            serve(ops.fused_linear_divergence, x, weight, x, weight, beta=beta, student_softcap=softcap)


ON_TRITON = True
WORK = {
    "train losses": trained(lambda: losses(4, softcap=30.0, label_smoothing=0.1)),
    "train losses per token": trained(lambda: per_token(4, softcap=30.0)),
    "train divergences": trained(lambda: per_token(4, betas=(0.0, 0.9, 1.0))),
}
CORE = ("train losses", "train losses per token")
LENGTHS = {
    "train losses": trained(lambda n: losses(n, 64)),
    "train losses per token": trained(lambda n: per_token(n, 64)),
}
