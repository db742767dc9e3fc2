from tilegym.cases.norms_and_activations import CASES

__all__ = ["CASES"]
