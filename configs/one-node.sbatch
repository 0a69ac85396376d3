#!/bin/bash
# sbatch one-node.sbatch train.py [ARGS]
# Flags given to sbatch override these lines. rankrun starts one rank for each GPU.
# The flags are those of docs/guide.md, for a script that saves into out and resumes from there.
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=1-0

exec rankrun slurm -- --max-restarts 3 --preload auto --hang-timeout 30min \
  --max-rss 95% --renew-loaders-at 80% --recycle-at 90% --checkpoint-dir out "$@"
