"""A volume provisioner for the default StorageClass: `provisioner.py FOLDER`, run on the node.

Each volume is a `local` one, in a new folder that only root may write. So, as on a cloud's disks, a pod depends on
`fsGroup`. Unlike them, it has no size.
"""

import http.client
import json
import shutil
import ssl
import sys
import time
from pathlib import Path

CLASS = {
    "metadata": {"name": "folders", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "flowcage.test/folders",
    "volumeBindingMode": "WaitForFirstConsumer",
}


def request(method, path, body=None):
    tls = ssl.create_default_context(cafile="/run/state/ca.crt")
    tls.load_cert_chain("/run/state/admin.crt", "/run/state/admin.key")
    connection = http.client.HTTPSConnection("127.0.0.1", context=tls)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse()


def volume(claim, folder, node):
    on_the_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    spec = {
        "capacity": claim["spec"]["resources"]["requests"],
        "accessModes": claim["spec"]["accessModes"],
        "storageClassName": claim["spec"]["storageClassName"],
        "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_the_node]}},
    }
    return {"metadata": {"name": folder.name}, "spec": spec}


request("POST", "/apis/storage.k8s.io/v1/storageclasses", CLASS).read()
# A server that has just started may refuse a watch.
while True:
    watch = request("GET", "/api/v1/persistentvolumeclaims?watch=true&resourceVersion=0")
    for event in map(json.loads, watch if watch.status == 200 else ()):
        if event["type"] == "ERROR":
            break
        claim = event["object"]
        folder = Path(sys.argv[1], claim["metadata"]["uid"])
        node = claim["metadata"].get("annotations", {}).get("volume.kubernetes.io/selected-node")
        if event["type"] == "DELETED":
            request("DELETE", f"/api/v1/persistentvolumes/{folder.name}").read()
            shutil.rmtree(folder, ignore_errors=True)
        elif node and not folder.exists():
            folder.mkdir(mode=0o755, parents=True)
            request("POST", "/api/v1/persistentvolumes", volume(claim, folder, node)).read()
    time.sleep(0.5)
