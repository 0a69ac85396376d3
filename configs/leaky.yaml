# yaml-language-server: $schema=job.schema.json
# For a job that leaks, and saves when it gets SIGUSR1. Near its budget every rank gets that signal,
# and the job starts again without spending a restart. examples/recycle_ddp.py shows the script's
# side. If your script saves by itself, use workstation.yaml.
version: 1
script: train.py
nproc-per-node: auto
preload: auto
max-rss: 90%
renew-loaders-at: 75%
recycle-at: 85%          # leave room for the checkpoint itself
checkpoint-timeout: 10min
max-restarts: 1
log-dir: logs
