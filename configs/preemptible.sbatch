#!/bin/bash
# sbatch preemptible.sbatch train.py [ARGS]
# Five minutes before the time limit every rank gets SIGUSR1. Once all have saved and exited 0, the
# job goes back into the queue, as it does without a node that has gone bad. examples/recycle_ddp.py
# shows the script's side.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# exec, because Slurm sends a B: signal to this shell alone. When Slurm preempts with a bare SIGTERM,
# --stop-scope rank lets a rank save before its loaders are stopped.
exec rankrun slurm -- --unattended --checkpoint-dir out --requeue --max-requeues 20 \
  --stop-scope rank "$@"
