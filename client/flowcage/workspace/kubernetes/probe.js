// Says whether this pod's network is "open" or "closed", by trying the one address that every pod is given: the API
// server's. A policy may take a moment to cover a new pod, so an open network is tried again. See isolation_checks.py.
const [retryMs, silenceMs] = Deno.args.map(Number);
const hostname = Deno.env.get("KUBERNETES_SERVICE_HOST");
const port = Number(Deno.env.get("KUBERNETES_SERVICE_PORT"));
const BLOCKED = ["EACCES", "ECONNREFUSED", "EHOSTUNREACH", "ENETUNREACH", "EPERM", "ETIMEDOUT"];
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

async function connects() {
  try {
    (await Deno.connect({ hostname, port })).close();
    return true;
  } catch (error) {
    if (BLOCKED.includes(error.code)) return false;
    throw error;
  }
}

async function silence() {
  // In steps, so that one long pause of this process does not pass for silence.
  for (let step = 0; step < 10; step++) await sleep(silenceMs / 10);
  return false;
}

if (!hostname || !port) throw new Error("the pod was given no address of the API server");
let open;
while ((open = await Promise.race([connects(), silence()])) && performance.now() < retryMs) await sleep(250);
console.log(open ? "open" : "closed");
Deno.exit();
