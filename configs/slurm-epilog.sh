#!/bin/sh
# For administrators: Epilog=/etc/slurm/slurm-epilog.sh in slurm.conf.
# Finishes the runs that Slurm killed outright. It becomes the job's user first, and leaves that
# user's living runs alone. Remove "|| true" to drain a node on which a process will not die.
PATH=$PATH:/usr/local/bin:/usr/bin
rankrun clean </dev/null || true
