# yaml-language-server: $schema=job.schema.json
# rankrun --config workstation.yaml
# The overnight run of docs/guide.md, for a script that saves into out and resumes from there.
version: 1
script: train.py
args: [--lr, 3e-4]
nproc-per-node: auto  # one rank for each GPU
max-restarts: 3
preload: auto
hang-timeout: 30min
max-rss: 80%          # of each rank's share of the memory, so that the desktop keeps the rest
renew-loaders-at: 80%
recycle-at: 90%
checkpoint-dir: out
log-dir: logs
tee: 3
