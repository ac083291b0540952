"""The rules that turn summaries into levels, each a Flower strategy."""
