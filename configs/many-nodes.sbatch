#!/bin/bash
# sbatch --nodes=4 many-nodes.sbatch train.py [ARGS]
# Nodes, ranks, master, port and run id all come from Slurm. Add --preflight to test the GPUs first.
# The flags are those of docs/unattended.md, for a script that saves into out and resumes from there.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=1-0
#SBATCH --requeue
#SBATCH --open-mode=append

exec rankrun slurm -- --unattended --checkpoint-dir out --requeue \
  --log-dir "logs/$SLURM_JOB_ID" --tee 3 "$@"
