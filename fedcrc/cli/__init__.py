"""The `fedcrc` command: words, then typed settings, one call, and its result printed."""
