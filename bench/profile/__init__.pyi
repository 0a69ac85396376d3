# Lets mypy tell this score.py from bench/diagnosis's. An __init__.py would hide Python's own
# `profile`, which PyTorch imports, from the scripts in bench/.
