# yaml-language-server: $schema=job.schema.json
# rankrun --config workstation.yaml
version: 1
script: train.py
args: [--lr, 3e-4]
nproc-per-node: auto  # one rank for each GPU
max-rss: 80%          # of each rank's share of the memory, so that the desktop keeps the rest
max-restarts: 2
log-dir: logs
tee: 3
