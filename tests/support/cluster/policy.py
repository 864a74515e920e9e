"""A network plugin, last in the chain, that stands in for one which enforces NetworkPolicy.

It knows only the manifests' kind of policy: a new pod that `matchLabels` selects loses its link. It passes over
a policy that is annotated `unenforced`, which is how a test gets a cluster that enforces none. While the
cluster's folder has a file `slow-NAMESPACE`, the pods there take 15 s to be taken down, as on a busy node.
"""

import http.client
import json
import os
import ssl
import subprocess
import sys
import time
from pathlib import Path


def get(path):
    tls = ssl.create_default_context(cafile="/run/state/ca.crt")
    tls.load_cert_chain("/run/state/admin.crt", "/run/state/admin.key")
    connection = http.client.HTTPSConnection("127.0.0.1", context=tls)
    connection.request("GET", path)
    return json.load(connection.getresponse())


def is_denied(namespace, name):
    labels = get(f"/api/v1/namespaces/{namespace}/pods/{name}")["metadata"].get("labels", {})
    return any(
        policy["spec"]["podSelector"].get("matchLabels", {}).items() <= labels.items()
        for policy in get(f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")["items"]
        if "unenforced" not in policy["metadata"].get("annotations", {})
    )


pod = dict(pair.partition("=")[::2] for pair in os.environ.get("CNI_ARGS", "").split(";"))
if os.environ["CNI_COMMAND"] == "DEL" and Path(f"/run/state/slow-{pod['K8S_POD_NAMESPACE']}").exists():
    time.sleep(15)
elif os.environ["CNI_COMMAND"] == "ADD":
    result = json.load(sys.stdin)["prevResult"]
    if is_denied(pod["K8S_POD_NAMESPACE"], pod["K8S_POD_NAME"]):
        (link,) = (each["name"] for each in result["interfaces"] if each["name"].startswith("veth"))
        subprocess.run(["ip", "link", "set", link, "down"], check=True)
    json.dump(result, sys.stdout)
