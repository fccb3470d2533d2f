#!/usr/bin/env bash
# Runs a job in as many allocations as it needs (see docs/how-to/slurm.md):
#
#   sbatch examples/requeue.sbatch ROOT python examples/pytorch_layers.py
#
# The command must take --root and --device-check, since each allocation has other cards.
#
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
exec stepkeep run --requeue "$1" -- srun "${@:2}" --root "$1" --device-check same-model
