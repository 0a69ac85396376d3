#!/bin/bash
# sbatch one-node.sbatch train.py [ARGS]
# Flags given to sbatch override these lines. rankrun starts one rank for each GPU.
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=1-0

exec rankrun slurm -- --max-rss 95% --max-restarts 1 "$@"
