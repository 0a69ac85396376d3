#!/bin/bash
# sbatch one-node.sbatch train.py [ARGS]
# Flags given to sbatch override these lines. rankrun starts one rank for each GPU.
# The flags are those of docs/unattended.md, for a script that saves into out and resumes from there.
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=1-0
#SBATCH --requeue
#SBATCH --open-mode=append

exec rankrun slurm -- --unattended --checkpoint-dir out --requeue "$@"
