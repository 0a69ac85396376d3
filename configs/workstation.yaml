# yaml-language-server: $schema=job.schema.json
# rankrun --config workstation.yaml
# The overnight run of docs/unattended.md, for a script that saves into out and resumes from there.
version: 1
script: train.py
args: [--lr, 3e-4]
nproc-per-node: auto  # one rank for each GPU
unattended: true
min-free-mem: 10%     # so that the desktop keeps some
checkpoint-dir: out
log-dir: logs
tee: 3
