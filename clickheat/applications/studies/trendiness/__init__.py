"""A study of whether the recent popularity of items predicts a user's first purchase."""
