"""Removes the folders that an ended service leaves in HDFS.

Muster never asks YARN to delete a service. For each such request the ResourceManager opens a connection to
ZooKeeper that it never closes. ZooKeeper allows a host 60 by default, and past those the ResourceManager
hangs whenever a service ends.
"""

from collections.abc import Mapping
from urllib.parse import quote, urlsplit

import httpx

from muster.submitters.protocol import Unreachable
from muster.submitters.yarn.rest_client import Rest, diagnostics_of


class ServiceFiles:
    def __init__(self, rest: Rest, configuration: Mapping[str, str]) -> None:
        self._rest, self._configuration = rest, configuration

    def folders(self, user: str) -> list[str]:
        """The folders in which YARN makes one for each service of the user."""
        setting = self._configuration.get
        home = f"{setting('dfs.user.home.dir.prefix', '/user')}/{user}"
        base = urlsplit(setting("yarn.service.base.path", ".yarn")).path
        temporary = urlsplit(setting("hadoop.tmp.dir", "/tmp")).path
        return [
            f"{base}/services" if base.startswith("/") else f"{home}/{base}/services",
            f"{temporary}/.yarn/services",
        ]

    def remove(self, service: str, user: str) -> None:
        for folder in self.folders(user):
            self._call("DELETE", f"{folder}/{service}", user, op="DELETE", recursive="true")

    def check(self, user: str) -> None:
        """Raises `Unreachable` if `remove` would find no active NameNode."""
        self._call("GET", "/", user, op="GETFILESTATUS")

    def _call(self, method: str, path: str, user: str, **query: str) -> None:
        faults = []
        for site in self._name_nodes():
            try:
                reply = self._rest.send(method, f"{site}/webhdfs/v1{quote(path)}", user=user, query=query)
            except httpx.TransportError as error:
                faults.append(f"{site}: {error}")
                continue
            if reply.is_success:
                return
            # A standby refuses too.
            faults.append(f"{site}: {diagnostics_of(reply)}")
        raise Unreachable(f"WebHDFS failed. {'; '.join(faults)}.")

    def _name_nodes(self) -> list[str]:
        if not (default := self._configuration.get("fs.defaultFS")):
            raise Unreachable("The ResourceManager's /conf does not name the cluster's file system.")
        if (file_system := urlsplit(default)).scheme != "hdfs":
            raise Unreachable(f"The cluster's file system, {default}, is not HDFS.")
        scheme = "https" if self._configuration.get("dfs.http.policy") == "HTTPS_ONLY" else "http"
        key = f"dfs.namenode.{scheme}-address"
        # With a name service, the key goes on with its name, and with that of each of its NameNodes.
        addresses = [
            address
            for name, address in self._configuration.items()
            if f"{name}.".startswith(f"{key}.{file_system.netloc}.")
        ] or [self._configuration.get(key, "0.0.0.0:9870")]
        host = file_system.hostname
        return [f"{scheme}://{address}".replace("//0.0.0.0:", f"//{host}:") for address in addresses]
