"""Several tokens from one pass over the weights. Something cheap guesses a *draft*, and one step checks all of it.

    text       ... the cat
    fed                cat  sat  on   a      the last token, and a draft of three
    chosen             sat  on   the  mat    what the model puts after each
    accepted           sat  on   the         up to the first that differs from the draft

Every accepted token is the model's own choice after its true prefix, so a draft changes only how long a text takes.
That holds for sampling too: see `choice.py`.

`rounds.py` is the loop. It gets drafts from `lookup.py`, `assistant.py` or `head.py`, has `checker.py` run the model on
them, and asks `pace.py` how long the next should be. They share the text through `tape.py`.
"""
