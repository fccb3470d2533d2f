"""`python -m stepkeep.autoround ROOT script.py ARGS`, or `ROOT --model ...` for its own command."""

from .._plugin import launch

if __name__ == "__main__":
    launch("stepkeep.autoround", "auto_round", host_command="auto_round")
