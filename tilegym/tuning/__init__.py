"""`tilegym tune` and `tilegym precompile`: the work that no call ever does."""
