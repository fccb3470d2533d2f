"""`python -m stepkeep.llmcompressor ROOT script.py ARGS`."""

from .._plugin import launch

if __name__ == "__main__":
    launch("stepkeep.llmcompressor", "llmcompressor")
