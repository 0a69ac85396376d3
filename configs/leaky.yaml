# yaml-language-server: $schema=job.schema.json
# For a job that leaks. Near its budget every rank gets SIGUSR1, saves and exits, and the job starts
# again without spending a restart. examples/recycle_ddp.py shows the script's side.
version: 1
script: train.py
nproc-per-node: auto
max-rss: 90%
recycle-at: 85%          # leave room for the checkpoint itself
checkpoint-timeout: 10min
max-restarts: 1
log-dir: logs
