"""Generation on a paged cache, with no knowledge of transformers.

To read it, start at `batch.py`, then `step.py` and `mixers/attention.py`. `runner.py` runs a step, `memory.py` holds
what lasts between steps, and `scheduler.py` chooses each step's tokens in continuous batching. `drafts`
gets several tokens from one step.
"""
