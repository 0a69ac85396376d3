"""Several nodes on one machine: each has a network and host name of its own, on one bridge."""

import os
import subprocess
import urllib.request
from pathlib import Path

from harness import AS_USER, RANKRUN, WORK, Process, until
from sandbox import CLONE_NEWNET, CLONE_NEWNS, MS_BIND, libc, mount

CLONE_NEWUTS = 1 << 26
SWITCH = "10.7.0.254"
TOOLS = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


def tool(*command, **options):
    return subprocess.run([str(word) for word in command], env=TOOLS, check=True, **options)


def replace_file(path, text):
    copy = WORK / Path(path).name
    copy.write_text(text)
    mount(copy, path, flags=MS_BIND)


class Node:
    def __init__(self, number, name):
        self.name, self.address, self.address6 = name, f"10.7.0.{number}", f"fd07::{number}"
        self.report = WORK / f"{name}.json"

        def furnish():
            assert libc.unshare(CLONE_NEWNET | CLONE_NEWUTS) == 0
            libc.sethostname(name.encode(), len(name))

        holder = subprocess.Popen(["/bin/sleep", "999"], preexec_fn=furnish)
        self._spaces = [os.open(f"/proc/{holder.pid}/ns/{kind}", 0) for kind in ("net", "uts")]
        outside = f"link add v{number} up master br0 type veth peer name eth0 netns {holder.pid}"
        tool("ip", *outside.split())
        holder.kill()
        holder.wait()
        inside = (
            f"link set lo up\nlink set eth0 up\naddr add {self.address}/24 dev eth0\n"
            f"addr add {self.address6}/64 dev eth0 nodad\n"
        )
        self.tool("ip", "-batch", "-", input=inside, text=True)

    def enter(self):
        for space in self._spaces:
            assert libc.setns(space, 0) == 0

    def _enter_as_user(self, hosts):
        self.enter()
        if hosts:
            assert libc.unshare(CLONE_NEWNS) == 0
            mount(hosts, "/etc/hosts", flags=MS_BIND)
        if AS_USER:
            os.setgroups([])
            os.setgid(AS_USER["group"])
            os.setuid(AS_USER["user"])

    def tool(self, *command, **options):
        return tool(*command, preexec_fn=self.enter, **options)

    def process(self, *command, env=None, hosts=None, **options):
        env = {"GLOO_SOCKET_IFNAME": "eth0", "NODE": self.name, **(env or {})}
        as_ourselves = dict.fromkeys(AS_USER)
        return Process(
            *command,
            env=env,
            preexec_fn=lambda: self._enter_as_user(hosts),
            **as_ourselves,
            **options,
        )

    def start(self, *arguments, **options):
        return self.process(RANKRUN, "--report", self.report, *arguments, **options)

    def cut_off(self):
        rules = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }}\n"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.tool("nft", "-f", "-", input=f"table inet cut {{\n{rules}}}\n", text=True)

    def reconnect(self):
        self.tool("nft", "delete table inet cut")


def make_nodes(*names, hosts=""):
    """No name resolves but localhost and those in `hosts`."""
    bridge = f"link add br0 up type bridge\naddr add {SWITCH}/24 dev br0\n"
    tool("ip", "-batch", "-", input=bridge, text=True)
    replace_file("/etc/hosts", f"127.0.0.1 localhost\n::1 localhost\n{hosts}\n")
    replace_file("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
    return [Node(number, name) for number, name in enumerate(names, 1)]


def start_etcd(host=SWITCH, *flags, scheme="http"):
    url = f"{scheme}://{host}:2379"
    listen = ["--listen-client-urls", url, "--advertise-client-urls", url]
    metrics = ["--listen-metrics-urls", "http://127.0.0.1:2381"]
    etcd = Process("/usr/bin/etcd", "--data-dir", WORK / "etcd", *listen, *metrics, *flags)
    etcd.until(
        lambda: "etcd_server_has_leader 1" in read_url("http://127.0.0.1:2381/metrics"), "etcd"
    )
    return etcd


def read_url(url, data=None):
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, data) as response:
            return response.read().decode()
    except OSError:
        return ""


def etcd_contents(host=SWITCH):
    everything = b'{"key": "AA==", "range_end": "AA=="}'
    return until(lambda: read_url(f"http://{host}:2379/v3/kv/range", everything))


def meeting_flags(backend, first, nnodes, conf=""):
    """The flags by which nodes meet at `first`, but for --node-rank."""
    flags = [f"--nnodes={nnodes}", f"--rdzv-conf={conf}", "--rdzv-id=job"]
    if backend == "static":
        return [*flags, f"--master-addr={first.address}", "--master-port=29500"]
    if backend == "file":
        flags[1] += ",store_type=file"
        return [*flags, "--rdzv-backend=c10d", f"--rdzv-endpoint={WORK}/meeting"]
    if backend == "c10d":
        return [*flags, "--rdzv-backend=c10d", f"--rdzv-endpoint={first.address}"]
    start_etcd()
    return [*flags, f"--rdzv-backend={backend}", f"--rdzv-endpoint={SWITCH}:2379"]
