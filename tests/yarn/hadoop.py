"""A real YARN on loopback: ZooKeeper, HDFS, two ResourceManagers and two NodeManagers, all Apache's own.

It has no Docker or cgroups. Its GPUs are a resource type that YARN counts, with no device behind it.
"""

import os
import random
import re
import shutil
import socket
import subprocess
import time
import xml.etree.ElementTree as xml
from contextlib import suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path

import httpx
import psutil

NODES = ("127.0.0.2", "127.0.0.3")
MANAGERS = ("rm1", "rm2")
MEMORY_MB, VCORES, GPUS = 8192, 8, 2
PATIENCE = 150
_YARN, _HDFS = "org.apache.hadoop.yarn.server", "org.apache.hadoop.hdfs.server"


def wait_for(condition, explain=lambda: ""):
    """Poll slowly: Java is slow to start, and slower if it is asked a hundred times a second."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting. {explain()}"
        time.sleep(0.2)
    return result


def _free_ports(count):
    """Below those that the kernel hands out: a standby leaves its ports unbound while other tests run."""
    ports = []
    for port in random.SystemRandom().sample(range(11000, 17000), 2 * count):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    return ports[:count]


def _write_settings(path, settings):
    root = xml.Element("configuration")
    for name, value in settings.items():
        entry = xml.SubElement(root, "property")
        xml.SubElement(entry, "name").text, xml.SubElement(entry, "value").text = name, str(value)
    xml.ElementTree(root).write(path)


class Hadoop:
    def __init__(self, folder, jars):
        self.folder, self.jars, self.processes = folder, jars, {}
        self._ports = _free_ports(24)
        self.zookeeper, self._hdfs, self._webhdfs = (self._ports.pop() for _ in range(3))
        self.urls = {name: f"http://127.0.0.1:{self._ports.pop()}" for name in MANAGERS}
        self.conf = folder / "conf"
        # Hadoop trusts a cookie over user.name.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self.http = httpx.Client(
            trust_env=False, params={"user.name": "tester"}, cookies=no_cookies, timeout=30
        )

    def start(self):
        self._configure()
        self._run("zookeeper", "org.apache.zookeeper.server.ZooKeeperServerMain", self.conf / "zoo.cfg")
        self._run("namenode", f"{_HDFS}.namenode.NameNode", "-format")
        assert self.processes["namenode"].wait(PATIENCE) == 0, self.warnings()
        self._run("namenode", f"{_HDFS}.namenode.NameNode")
        self._run("datanode", f"{_HDFS}.datanode.DataNode")
        for name in MANAGERS:
            self.start_manager(name)
        for host in NODES:
            self.start_node(host)
        self.wait_for_nodes()
        wait_for(self._has_data_node, self.warnings)
        self._webhdfs_call("PUT", "/", op="SETPERMISSION", permission=777)

    def _has_data_node(self):
        with suppress(httpx.HTTPError, ValueError):
            query = {"qry": "Hadoop:service=NameNode,name=FSNamesystemState"}
            [state] = self.http.get(f"http://127.0.0.1:{self._webhdfs}/jmx", params=query).json()["beans"]
            return state["NumLiveDataNodes"] and state["CapacityRemaining"]

    def start_manager(self, name):
        self._run(name, f"{_YARN}.resourcemanager.ResourceManager", f"-Dyarn.resourcemanager.ha.id={name}")

    def start_node(self, host):
        self._run(host, f"{_YARN}.nodemanager.NodeManager", f"-Dyarn.nodemanager.hostname={host}")

    def wait_for_nodes(self):
        def all_running():
            assert all(process.poll() is None for process in self.processes.values()), self.warnings()
            return self.active() and self.get("metrics")["clusterMetrics"]["activeNodes"] == len(NODES)

        wait_for(all_running)

    def active(self):
        for name, url in self.urls.items():
            with suppress(httpx.HTTPError, ValueError, KeyError):
                if self.http.get(f"{url}/ws/v1/cluster/info").json()["clusterInfo"]["haState"] == "ACTIVE":
                    return name
        return None

    def get(self, route):
        return self.http.get(f"{self.urls[self.active()]}/ws/v1/cluster/{route}").json()

    def applications(self):
        return (self.get("apps")["apps"] or {}).get("app", [])

    def live(self):
        return [
            application
            for application in self.applications()
            if application["state"] not in ("FINISHED", "FAILED", "KILLED")
        ]

    def names_in_hdfs(self, folder):
        listing = self._webhdfs_call("GET", folder, op="LISTSTATUS").json()
        return {entry["pathSuffix"] for entry in listing["FileStatuses"]["FileStatus"]}

    def _webhdfs_call(self, method, path, **query):
        url, as_superuser = f"http://127.0.0.1:{self._webhdfs}/webhdfs/v1{path}", {"user.name": "hdfs"}
        return self.http.request(method, url, params=query | as_superuser).raise_for_status()

    def zookeeper_connections(self):
        """How many the active ResourceManager has."""
        connections = psutil.Process(self.processes[self.active()].pid).net_connections()
        return sum(each.raddr.port == self.zookeeper for each in connections if each.raddr)

    def warnings(self):
        """The first warnings of each daemon, since a fault of the cluster fails every later test too."""
        lines = []
        for log in sorted(self.folder.glob("*.log")):
            found = re.findall(r"\] ((?:WARN|ERROR|FATAL) .{,200})", log.read_text(errors="replace"))
            kinds = {re.sub(r"\w*\d\w*", "", line): line for line in found}
            lines += [f"{log.stem}: {line}" for line in list(kinds.values())[:15]]
        return "\n".join(lines)

    def cluster(self, **keys):
        return {"name": "hadoop", "submitter": "yarn", "url": list(self.urls.values())} | keys

    def kill_application(self, application):
        url = f"{self.urls[self.active()]}/ws/v1/cluster/apps/{application['id']}/state"
        self.http.put(url, json={"state": "KILLED"}).raise_for_status()

    def kill(self, name):
        with self.processes.pop(name) as process:
            process.kill()

    def containers(self):
        """Every process that a NodeManager of this cluster has started, orphans too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LOCAL_DIRS", "").startswith(str(self.folder)):
                    found.append(process)
        return found

    def wait_until_empty(self):
        def left():
            return [process.as_dict(["pid", "ppid", "cmdline", "cwd"]) for process in self.containers()]

        wait_for(lambda: not self.containers(), left)

    def close(self):
        for name in list(self.processes):
            self.kill(name)
        self.kill_containers()
        self.http.close()

    def kill_containers(self):
        for process in self.containers():
            with suppress(psutil.Error):
                process.kill()

    def _run(self, name, *words):
        java = Path(shutil.which("java")).resolve()
        options = [
            *("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"),
            *("--add-opens=java.base/java.lang=ALL-UNNAMED", f"-Djdk.net.hosts.file={self.conf}/hosts"),
        ]
        env = {"PATH": os.environ["PATH"], "JAVA_HOME": java.parents[1], "HADOOP_CONF_DIR": self.conf}
        env |= {"JDK_JAVA_OPTIONS": " ".join(options), "HADOOP_HOME": self.folder}
        if name == "namenode":
            env["HADOOP_USER_NAME"] = "hdfs"
        with (self.folder / f"{name}.log").open("a") as log:
            command = [java, "-Xmx512m", "-cp", f"{self.conf}:{self.jars}/*", *words]
            self.processes[name] = subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=self.folder)

    def _configure(self):
        # HDFS needs the folders of its web pages, which its jar lacks.
        for pages in ("hdfs", "datanode"):
            (self.conf / "webapps" / pages).mkdir(parents=True)
        # So that Java asks no name server.
        hosts = [f"127.0.0.1 localhost {socket.gethostname()}", *(f"{host} {host}" for host in NODES)]
        files = {
            "hosts": hosts,
            "zoo.cfg": [
                *(f"dataDir={self.folder}/zookeeper", f"clientPort={self.zookeeper}", "tickTime=1000"),
                *("clientPortAddress=127.0.0.1", "admin.enableServer=false", "forceSync=no"),
                # The limit is for each address, and here all clients have one.
                "maxClientCnxns=0",
            ],
            "log4j.properties": [
                *("log4j.rootLogger=INFO,out", "log4j.appender.out=org.apache.log4j.ConsoleAppender"),
                "log4j.appender.out.layout=org.apache.log4j.TTCCLayout",
            ],
        }
        for name, lines in files.items():
            (self.conf / name).write_text("\n".join(lines) + "\n")
        _write_settings(self.conf / "core-site.xml", self._core())
        _write_settings(self.conf / "hdfs-site.xml", self._file_system())
        _write_settings(self.conf / "yarn-site.xml", self._yarn())
        _write_settings(self.conf / "resource-types.xml", {"yarn.resource-types": "yarn.io/gpu"})
        _write_settings(
            self.conf / "node-resources.xml", {"yarn.nodemanager.resource-type.yarn.io/gpu": GPUS}
        )
        queues = {
            "resource-calculator": "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator",
            "maximum-am-resource-percent": 1,
            "root.queues": "default,research,closed,tiny,single",
            "root.default.capacity": 50,
            "root.research.capacity": 20,
            "root.single.capacity": 10,
            "root.single.maximum-applications": 1,
            "root.single.user-limit-factor": 10,
            "root.closed.capacity": 0,
            "root.closed.state": "STOPPED",
            "root.tiny.capacity": 20,
            "root.tiny.maximum-capacity": 20,
            "root.default.user-limit-factor": 10,
            "root.research.user-limit-factor": 10,
        }
        _write_settings(
            self.conf / "capacity-scheduler.xml",
            {f"yarn.scheduler.capacity.{k}": v for k, v in queues.items()},
        )

    def _core(self):
        return {
            "fs.defaultFS": f"hdfs://127.0.0.1:{self._hdfs}",
            "hadoop.tmp.dir": self.folder / "tmp",
            "hadoop.zk.address": f"127.0.0.1:{self.zookeeper}",
            "hadoop.zk.timeout-ms": 6000,
            "hadoop.registry.zk.quorum": f"127.0.0.1:{self.zookeeper}",
            "hadoop.security.group.mapping": "org.apache.hadoop.security.NullGroupsMapping",
        }

    def _file_system(self):
        return {
            "dfs.namenode.http-address": f"127.0.0.1:{self._webhdfs}",
            **{f"dfs.datanode.{kind}address": "127.0.0.1:0" for kind in ("", "http.", "ipc.")},
            "dfs.datanode.hostname": "127.0.0.1",
            "dfs.replication": 1,
        }

    def _yarn(self):
        manager = {
            "ha.enabled": "true",
            "ha.rm-ids": ",".join(MANAGERS),
            "cluster-id": "tests",
            "recovery.enabled": "true",
            "store.class": f"{_YARN}.resourcemanager.recovery.ZKRMStateStore",
            "work-preserving-recovery.scheduling-wait-ms": 1000,
            "connect.retry-interval.ms": 500,
            "nodemanagers.heartbeat-interval-ms": 200,
        }
        for name, url in self.urls.items():
            manager |= {
                f"hostname.{name}": "127.0.0.1",
                f"webapp.address.{name}": url.removeprefix("http://"),
            }
            for kind in ("", "scheduler.", "admin.", "resource-tracker."):
                manager[f"{kind}address.{name}"] = f"127.0.0.1:{self._ports.pop()}"
        hostname = "${yarn.nodemanager.hostname}"
        node = {
            **{f"{kind}address": f"{hostname}:{self._ports.pop()}" for kind in ("", "localizer.", "webapp.")},
            **{f"{kind}-dirs": f"{self.folder}/{hostname}/{kind}" for kind in ("local", "log")},
            "resource.memory-mb": MEMORY_MB,
            "resource.cpu-vcores": VCORES,
            "vmem-check-enabled": "false",
            # Or it would leave memory to the cgroups that it does not have.
            "resource.memory.enforced": "false",
            "remote-app-log-dir": (self.folder / "aggregated").as_uri(),
            "disk-health-checker.enable": "false",
            "env-whitelist": "JAVA_HOME,HADOOP_CONF_DIR,PATH,JDK_JAVA_OPTIONS",
        }
        return {
            **{f"yarn.resourcemanager.{key}": value for key, value in manager.items()},
            **{f"yarn.nodemanager.{key}": value for key, value in node.items()},
            "yarn.scheduler.minimum-allocation-mb": 256,
            "yarn.scheduler.maximum-allocation-mb": MEMORY_MB // 2,
            "yarn.scheduler.maximum-allocation-vcores": VCORES,
            "yarn.log-aggregation-enable": "true",
            "yarn.webapp.api-service.enable": "true",
            "yarn.service.framework.path": self.folder / "none.tar.gz",
            "yarn.service.classpath": f"{self.jars}/*",
        }
