"""Jobs that are stopped, killed and recycled at seeded moments. `scripts/chaos saves` runs more.

Each has 1 to 4 ranks on one or two nodes, meets one to three faults, and is then run to its end.
"""

import collections
import json
import os
import random
import re
import runpy
import shutil
import time
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
from harness import JOBS, WORK, lines_of, signal_if_there, start, touch

JOB = JOBS / "saving_job.py"
RUNS = int(os.environ.get("RANKRUN_SAVE_RUNS", 18))
FIRST_SEED = int(os.environ.get("RANKRUN_CHAOS_SEED", 0))
BATCHES = max(RUNS // 6, 1)


class Trial:
    def __init__(self, seed):
        self.job, self.dice = runpy.run_path(JOB), random.Random(seed)
        self.way = self.job["WAYS"][seed % len(self.job["WAYS"])]
        self.engine = self.dice.choices(["torch", "steps", "plain"], [1, 5, 2])[0]
        self.nodes, self.per_node = self.dice.choice([(1, 1), (1, 2), (1, 3), (2, 1), (2, 2)])
        self.ranks = self.nodes * self.per_node
        self.writers = 1 if self.way in self.job["BY_RANK_0"] else self.ranks
        self.faults = self.dice.choices(["stop", "kill", "recycle"], k=self.dice.randint(1, 3))
        self.launchers, self.launches, self.said = [], 0, ""

    def __str__(self):
        return f"{self.way}, {self.engine}, {self.nodes}x{self.per_node}, {self.faults}"

    def diary(self, kind=None):
        return [line.split() for line in lines_of("diary") if line.startswith(kind or "")]

    def launch(self):
        self.launches += 1
        budget, growth = (1200, 500) if self.engine == "torch" else (120, 65)
        flags = [f"--nproc={self.per_node}", "--max-restarts=9", "--checkpoint-dir=out"]
        flags += [f"--max-rss={budget}M", "--recycle-at=50%", "--recycle-min-uptime=0"]
        flags += ["--preload=torch"] * (self.engine == "torch")
        nodes = [
            [f"--nnodes={self.nodes}", "--master-port=29600", f"--node-rank={n}"] for n in (0, 1)
        ]
        environment = {"LAUNCH": self.launches, "GROWTH": growth << 20}
        self.starts_another_attempt(
            lambda: self.launchers.extend(
                start(
                    *flags,
                    *node,
                    f"--report=report{n}.json",
                    JOB,
                    self.way,
                    self.engine,
                    env=environment,
                )
                for n, node in enumerate(nodes if self.nodes > 1 else [[]])
            )
        )

    def starts_another_attempt(self, cause):
        before = len(self.diary("resumed"))
        cause()
        self.launchers[0].until(lambda: len(self.diary("resumed")) >= before + self.ranks)

    def end(self, status):
        assert [one.code for one in self.launchers] == [status] * self.nodes
        for node in range(self.nodes):
            saves = json.loads((WORK / f"report{node}.json").read_text())["saves"]
            if saves["last"] and not saves["last_is_damaged"]:
                step = int([0, *re.findall(r"step_(\d+)", saves["last"])][-1])
                assert self.job["load"](self.way, step, self.ranks), saves
        self.said += "".join(one.err for one in self.launchers)
        self.launchers = []

    def wait_for_a_moment(self):
        lines = len(self.diary()) + self.dice.randint(0, 8 * self.writers)
        self.launchers[0].until(lambda: len(self.diary()) >= lines)
        time.sleep(self.dice.choice([0, 0.03, 0.15]) * self.dice.random())  # the fault's moment

    def run(self):
        self.launch()
        for fault in self.faults:
            self.wait_for_a_moment()
            if fault == "stop":
                number = self.dice.choice([SIGTERM, SIGINT])
                self.dice.choice(self.launchers).signal(number)
                self.end(128 + number)
                self.launch()
            elif fault == "kill":
                pid = int(self.dice.choice(self.diary("resumed")[-self.ranks :])[3])
                self.job["note"]("kill")
                self.starts_another_attempt(lambda pid=pid: signal_if_there(pid, SIGKILL))
            else:
                self.starts_another_attempt(lambda: touch("grow"))
        touch("enough")
        self.end(0)
        self.check_saves()
        self.check_weights()

    def check_saves(self):
        saved, whole, best, was_killed = collections.defaultdict(set), set(), 0, False
        unfinished = set()
        for kind, step, rank, *_ in (line + ["0", "0"] for line in self.diary()):
            was_killed |= kind == "kill"
            if kind == "begins":
                unfinished.add(step)
            elif kind == "saved":
                saved[step].add(rank)
                if len(saved[step]) == self.writers:
                    best = int(step)
                    whole.add(best)
                    unfinished.discard(step)
            elif kind == "resumed" and rank == "0":
                # Nothing can save a job that is killed while it writes over its only checkpoint.
                is_excused = was_killed and unfinished and self.way in self.job["IN_PLACE"]
                assert int(step) >= best or is_excused, f"step {best} was lost"
                best, was_killed = int(step), False
                whole.add(best)
                saved.clear()
                unfinished.clear()
        announced = re.findall(r"(?:ago:|just saved) out/step_(\d+)", self.said)
        assert set(map(int, announced)) <= whole

    def check_weights(self):
        ends = {(int(step), weights) for _, step, _, weights in self.diary("finished")}
        weights = None
        for step in range(1, max(ends)[0] + 1):
            weights = self.job["trained"](weights, step, self.engine)
        assert ends == {(step, repr(weights).replace(" ", ""))}


@pytest.mark.parametrize("batch", range(BATCHES))
def test_no_whole_save_is_lost_and_the_weights_are_an_undisturbed_runs(batch):
    faults = collections.Counter()
    for seed in range(FIRST_SEED + batch, FIRST_SEED + RUNS, BATCHES):
        trial = Trial(seed)
        print("seed", seed, trial)
        trial.run()
        faults.update(trial.faults)
        for path in WORK.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    print(dict(faults))
